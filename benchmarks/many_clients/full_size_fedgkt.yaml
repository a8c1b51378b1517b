# The setting of Marcellino, Villani and Bonelli, with FedGKT.
name: resnet50_fedgkt
method: {name: fedgkt}
model: {name: resnet50}
rounds: 50
local: {epochs: 5, batch_size: 16, lr: 0.01, momentum: 0.5, warmup_rounds: 0, schedule: constant, clip: null}
simulate:
  data: {kind: torchvision, name: CIFAR10, path: ../../data/torchvision}
  sites: 100
  partition: {kind: iid}
  # Scoring 100 personal models on all test images would take longer than training them.
  cross_site: false
federation: {participation: 0.1}
