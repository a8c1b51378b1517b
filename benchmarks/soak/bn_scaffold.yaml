# The small network on the digits, at three provisioned sites.
method: bn_scaffold
model: small_cnn
sites: [hospital-a, hospital-b, hospital-c]
rounds: 1500
local: {lr: 0.05, clip: null}
privacy: {secure: false}
evaluation: {every: 30, keep: last}
compute: {threads: 1}
