# A linear classifier on a frozen ResNet-18's features. run.py adds the data, the batch size and the noise.
method: lockstep
model: {name: "benchmarks.privacy.run:Head"}
rounds: 60
local: {steps: 1, warmup_rounds: 3, clip: null}
evaluation: {every: 60}
privacy: {secure: true}
