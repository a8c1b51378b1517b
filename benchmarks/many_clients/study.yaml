# The setting of Marcellino, Villani and Bonelli, with small_cnn in place of ResNet-50.
name: small_fedmix
method: {name: fedmix}
model: {name: small_cnn}
rounds: 50
local: {epochs: 5, batch_size: 16, lr: 0.01, momentum: 0.5, warmup_rounds: 0, schedule: constant, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 100
  partition: {kind: iid}
  cross_site: false
federation: {participation: 0.1}
evaluation: {every: 50, select_by: accuracy, keep: best}
