# The worst case: one step on one CIFAR-10 image. See docs/audit.md.
name: cifar10_one_image
method: fedavg
model: small_cnn
local: {steps: 1, batch_size: 1, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 2
  partition: {kind: iid}
