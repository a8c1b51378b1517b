# MNIST at five sites of disjoint classes, one local step a round.
rounds: 600
local: {steps: 1, batch_size: 128, lr: 0.1, weight_decay: 0.0005, warmup_rounds: 50, clip: null}
simulate:
  data: {kind: npz, path: ../../data/mnist/mnist.npz}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 100, replicates: 200, select_by: accuracy, keep: best}
compute: {workers: 0}
