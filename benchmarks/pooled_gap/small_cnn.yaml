# Lockstep at sites of disjoint classes, which share a batch of 160. run.py varies the data and the sites.
method: lockstep
model: {name: small_cnn, norm: reference}
rounds: 400
local: {steps: 1, batch_size: 32, warmup_rounds: 20, augment: natural, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 200, select_by: accuracy, keep: best}
