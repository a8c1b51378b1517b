# Masses of CBIS-DDSM at three simulated hospitals: site-1 has the dense breasts, site-2 the fatty, site-3 the scattered.
# run.py writes the site files that it reads.
name: cbis_malignancy
simulate:
  data: {kind: sheet, path: ../../results/real_sites/cbis/split-1.yaml}
  sites: 3
  partition: {kind: column, column: site}
  cross_site: false
method: lockstep
classes: [benign, malignant]
images: {kind: plain, size: 64}
model: {name: resnet18, pretrained: timm/resnet18.a1_in1k, freeze: [conv1, bn1, layer1], reference_images: 16}
rounds: 100
local: {batch_size: 16, warmup_rounds: 10, augment: medical, clip: null}
evaluation: {every: 100, select_by: auc, positive_class: malignant}
compute: {precision: bfloat16}
