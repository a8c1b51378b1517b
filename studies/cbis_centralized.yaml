# The yardstick for cbis.yaml: the same patients, splits and settings, with the images pooled.
name: cbis_centralized
simulate:
  data: {kind: sheet, path: ../data/cbis_sites/pooled.yaml}
  sites: 3
  partition: {kind: column, column: site}
method: {name: centralized}
classes: [benign, malignant]
images: {kind: plain, size: 64}
model: {name: resnet18, pretrained: timm/resnet18.a1_in1k, freeze: [conv1, bn1, layer1], norm: batch}
rounds: 10
local: {steps: 10, batch_size: 32, lr: 0.01, momentum: 0.9, warmup_rounds: 1, augment: medical, clip: null}
evaluation: {every: 2, select_by: auc, positive_class: malignant, specificity: 0.9, keep: best, split: by_id}
