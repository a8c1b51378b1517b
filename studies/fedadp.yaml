# scikit-learn's handwritten digits at three sites that hold different classes.
# This tiny model's budgets give the sites batches of 8, 16 and 32.
method: {name: fedadp, memory_mb: [0.9, 1.3, 2]}
model: {name: small_cnn}
rounds: 60
local: {steps: 10, batch_size: 32, lr: 0.05}
simulate:
  data: {kind: digits}
  sites: 3
  partition: {kind: labels}
