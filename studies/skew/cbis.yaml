# Pretrained weights on CBIS-DDSM, with the benign masses at one site and the malignant ones at the other.
# docs/results/lockstep.md has the commands.
simulate:
  data: {kind: sheet, path: ../../data/cbis_sites/pooled.yaml}
  sites: 2
  partition: {kind: labels}
method: {name: lockstep}
classes: [benign, malignant]
images: {kind: plain, size: 64}
model: {name: resnet18, pretrained: timm/resnet18.a1_in1k, freeze: [conv1, bn1, layer1]}
rounds: 120
local: {steps: 1, batch_size: 16, warmup_rounds: 6, augment: medical, clip: null}
evaluation: {every: 20, positive_class: malignant, select_by: accuracy, keep: best, split: by_id}
