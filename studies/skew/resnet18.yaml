# ResNet-18 at five sites of disjoint classes, short enough for a CPU. docs/results/label-skew.md has the results.
model: {name: resnet18}
rounds: 80
local: {steps: 1, batch_size: 32, lr: 0.03, weight_decay: 0.0005, warmup_rounds: 10, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 0, replicates: 200, select_by: accuracy}
