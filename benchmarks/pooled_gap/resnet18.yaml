# Lockstep with ResNet-18 on CIFAR-10, at five sites of disjoint classes that share a batch of 80.
method: lockstep
model: {name: resnet18, norm: reference}
rounds: 160
local: {steps: 1, batch_size: 16, warmup_rounds: 8, augment: natural, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 80, select_by: accuracy, keep: best}
