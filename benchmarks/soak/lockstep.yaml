# The small network on the digits, at three provisioned sites.
method: lockstep
model: small_cnn
sites: [hospital-a, hospital-b, hospital-c]
rounds: 3000
local: {optimizer: adamw, clip: null}
privacy: {secure: true}
evaluation: {keep: last}
compute: {threads: 1}
