# MNIST at ten sites with skewed classes. docs/results/personalisation.md has the command and results.
name: fedbps_mnist
method: {name: fedbps}
model: {name: small_cnn}
rounds: 30
local: {steps: 10, batch_size: 32, lr: 0.03, momentum: 0.9, warmup_rounds: 2, clip: null}
simulate:
  data: {kind: npz, path: ../../data/mnist/mnist.npz}
  sites: 10
  partition: {kind: dirichlet, alpha: 0.5}
evaluation: {every: 10, replicates: 100, select_by: accuracy, keep: best}
