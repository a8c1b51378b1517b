# A short run of BN-SCAFFOLD with plain averaging. run.py varies the data, the model and the clip.
method: bn_scaffold
rounds: 20
local: {steps: 5, batch_size: 16, lr: 0.05, warmup_rounds: 1}
simulate:
  data: {kind: folder, path: ../../data/cifar10, limit: 3000}
evaluation: {every: 60, keep: last}
