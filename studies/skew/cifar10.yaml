# CIFAR-10 at two sites with five classes each: a few minutes on a CPU, enough to see learning.
model: {name: resnet18}
rounds: 12
local: {steps: 10, batch_size: 32, lr: 0.02, warmup_rounds: 2, augment: natural}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 2
  partition: {kind: labels}
