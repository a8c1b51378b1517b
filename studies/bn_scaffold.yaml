# scikit-learn's handwritten digits at three sites that hold different classes.
method: {name: bn_scaffold}
model: {name: small_cnn}
rounds: 60
local: {steps: 10, batch_size: 32}
simulate:
  data: {kind: digits}
  sites: 3
  partition: {kind: labels}
