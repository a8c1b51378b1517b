# scikit-learn's handwritten digits at three sites that hold different classes. One round fits the head.
# Random features suffice for digits. For medical images, leave `model` out at real sites, or name a pretrained one.
method: {name: probe}
model: {name: small_cnn}
simulate:
  data: {kind: digits}
  sites: 3
  partition: {kind: labels}
