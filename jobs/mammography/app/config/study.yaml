format: 2
name: mammography
task: classification
method:
  name: lockstep
model:
  name: resnet18
  norm: reference
  reference_images: null
  groups: 2
  alpha: auto
  stem: standard
  pretrained: timm/resnet18.a1_in1k
  standardisation: auto
  rescale: true
  freeze: []
  arguments: {}
rounds: 5000
local:
  steps: 1
  epochs: null
  batch_size: 16
  optimizer: adamw
  lr: 0.001
  momentum: 0.0
  beta1: 0.9
  weight_decay: 0.0
  warmup_rounds: 250
  schedule: cosine
  clip: 5.0
  loss: cross_entropy
  augment: medical
  balance: sampling
server: null
compression:
  rank: 48
seed: 0
simulate: null
sites:
- hospital-a
- hospital-b
- hospital-c
test_sites: []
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
  spacing: null
  window: null
  version: 2
federation:
  participation: 1.0
  weights: samples
  min_sites: null
  round_timeout: 7200.0
  allow_changed_data: false
evaluation:
  level: image
  subgroups: []
  age_bands:
  - 40
  - 50
  - 60
  - 70
  split: by_class
  special_views: []
  every: 250
  select_by: auc
  keep: auto
  specificity: 0.9
  positive_class: malignant
  replicates: 500
privacy:
  secure: true
  hide_counts: false
  noise_multiplier: null
  unit: patient
  clip: 1.0
  statistics_clip: 0.25
  delta: 1e-05
  max_epsilon: null
  colluders: 1
device: auto
compute:
  threads: null
  precision: float32
  channels_last: null
  workers: null
reasons:
  local.clip: unclipped steps blow up on real images
  local.steps: a round is one step
  local.warmup_rounds: it is a twentieth of the rounds, and at least 5
  evaluation.every: it is a twentieth of the rounds, and at least 5
  model.norm: an image's loss then depends on no other image
  local.optimizer: the optimiser's state lasts from round to round
  local.lr: it is AdamW's usual rate
  privacy.secure: a round has 3 or more real sites
