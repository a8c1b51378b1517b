# scikit-learn's handwritten digits at three sites that hold different classes. A round is one step.
method: {name: lockstep}
model: {name: small_cnn}
rounds: 600
local: {batch_size: 32}
simulate:
  data: {kind: digits}
  sites: 3
  partition: {kind: labels}
