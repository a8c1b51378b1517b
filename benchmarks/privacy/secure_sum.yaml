# The worst case for a secure sum: one step on one CIFAR-10 image, at each of three sites.
method: lockstep
model: small_cnn
local: {steps: 1, batch_size: 1, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 3
  partition: {kind: iid}
privacy: {secure: true}
