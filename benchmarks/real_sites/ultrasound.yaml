# Malignancy in breast ultrasound from three real sources: site-1 is Cairo, site-2 Ciudad Real, and site-3 Poland.
# run.py writes the site files that it reads.
name: ultrasound_malignancy
simulate:
  data: {kind: sheet, path: ../../results/real_sites/ultrasound/split-1.yaml}
  sites: 3
  partition: {kind: column, column: site}
  cross_site: false
method: lockstep
classes: [other, malignant]
images: {kind: plain, size: 128}
model: {name: resnet18, pretrained: timm/resnet18.a1_in1k, freeze: [conv1, bn1, layer1], reference_images: 8}
rounds: 120
local: {batch_size: 16, warmup_rounds: 10, augment: natural, clip: null}
evaluation: {every: 120, select_by: auc, positive_class: malignant}
compute: {precision: bfloat16}
