# MNIST at five sites with two digits each. It is untuned: the default rate, with no clip.
simulate:
  data: {kind: npz, path: ../../data/mnist/mnist.npz}
  sites: 5
  partition: {kind: labels}
local: {clip: null}
evaluation: {select_by: accuracy, keep: best}
