# Fashion-MNIST at ten sites with skewed classes, for 43 passes over a site's images.
name: fedbps_fashion_mnist
method: {name: fedbps}
model: {name: small_cnn}
rounds: 120
local: {steps: 30, batch_size: 64, lr: 0.03, momentum: 0.9, weight_decay: 0.0005, warmup_rounds: 2, augment: shift, clip: null}
simulate:
  data: {kind: idx, path: ../../data/fashion-mnist}
  sites: 10
  partition: {kind: dirichlet, alpha: 0.5}
evaluation: {every: 20, replicates: 100, select_by: accuracy, keep: best}
