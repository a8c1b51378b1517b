# Fashion-MNIST at five sites of two classes each.
rounds: 40
local: {steps: 10, batch_size: 32, lr: 0.05, warmup_rounds: 3, clip: null}
images: {size: 14}
simulate:
  data: {kind: idx, path: ../../data/fashion-mnist}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 1000, replicates: 100, select_by: accuracy}
