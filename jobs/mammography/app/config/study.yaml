format: 1
name: mammography
method:
  name: bn_scaffold
  option: II
  server_rate: 1.0
  personal: none
  correction: renormalised
  variance_floor: 0.3
  statistics_decay: 0.9
  gradient_decay: 0.9
  pooled_share: 0.8
model:
  name: resnet18
  norm: batch
  groups: 2
  alpha: auto
  stem: standard
  pretrained: null
  freeze: []
  arguments: {}
rounds: 100
local:
  steps: 50
  epochs: null
  batch_size: 16
  optimizer: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0001
  warmup_rounds: 5
  schedule: cosine
  clip: null
  loss: cross_entropy
  augment: medical
  balance: sampling
server:
  optimizer: sgd
  lr: null
  momentum: null
  weight_decay: 0.0
seed: 0
simulate: null
sites:
- hospital-a
- hospital-b
- hospital-c
dataset: null
classes:
- benign
- malignant
images:
  kind: mammogram
  size:
  - 1024
  - 640
  channels: null
federation:
  participation: 1.0
  weights: samples
  min_sites: null
  round_timeout: 7200.0
  allow_changed_data: false
evaluation:
  every: 5
  select_by: auc
  keep: best
  specificity: 0.9
  positive_class: malignant
  replicates: 500
privacy: null
device: auto
compute:
  threads: null
  precision: float32
  channels_last: null
  workers: null
