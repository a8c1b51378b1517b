# CIFAR-10 at five sites of two classes each. Nothing is said of the optimiser.
model: resnet18
rounds: 32
local: {batch_size: 80, augment: natural}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 1000}
