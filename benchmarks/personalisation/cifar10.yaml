# CIFAR-10 at ten sites with skewed classes, for 33 passes over a site's images.
name: fedbps_cifar10
method: {name: fedbps}
model: {name: small_cnn}
rounds: 40
local: {steps: 20, batch_size: 48, lr: 0.03, momentum: 0.9, warmup_rounds: 2, augment: natural, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 10
  partition: {kind: dirichlet, alpha: 0.5}
evaluation: {every: 20, replicates: 100, select_by: accuracy, keep: best}
