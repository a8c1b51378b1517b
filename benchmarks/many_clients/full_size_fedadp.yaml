# The setting of Marcellino, Villani and Bonelli, with FedAdp.
name: resnet50_fedadp
# These budgets give the sites batches of 2, 4, 8, 16, 32 and 64 in turn.
method: {name: fedadp, memory_mb: [294, 300, 310, 335, 380, 450]}
model: {name: resnet50}
rounds: 50
local: {epochs: 5, batch_size: 16, lr: 0.01, momentum: 0.5, warmup_rounds: 0, schedule: constant, clip: null}
simulate:
  data: {kind: torchvision, name: CIFAR10, path: ../../data/torchvision}
  sites: 100
  partition: {kind: iid}
federation: {participation: 0.1}
