# CIFAR-10 at four sites with different class mixes. trade_off.py varies the method and the protection.
name: trade_off
method: fedavg
model: small_cnn
rounds: 40
local: {steps: 10, batch_size: 32, lr: 0.05, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 4
  partition: {kind: dirichlet, alpha: 0.5}
evaluation: {every: 0, keep: last}
