# The setting of Marcellino, Villani and Bonelli, with FedMix.
name: resnet50_fedmix
method: {name: fedmix}
model: {name: resnet50}
rounds: 50
local: {epochs: 5, batch_size: 16, lr: 0.01, momentum: 0.5, warmup_rounds: 0, schedule: constant, clip: null}
simulate:
  data: {kind: torchvision, name: CIFAR10, path: ../../data/torchvision}
  sites: 100
  partition: {kind: iid}
federation: {participation: 0.1}
