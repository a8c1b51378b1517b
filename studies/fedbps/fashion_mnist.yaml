# Fashion-MNIST at ten sites with skewed classes. docs/results/personalisation.md has the command and results.
name: fedbps_fashion_mnist
method: {name: fedbps}
model: {name: small_cnn}
rounds: 40
local: {steps: 30, batch_size: 64, lr: 0.03, momentum: 0.9, warmup_rounds: 2}
simulate:
  data: {kind: idx, path: ../../data/fashion-mnist}
  sites: 10
  partition: {kind: dirichlet, alpha: 0.5}
evaluation: {every: 20, replicates: 100}
