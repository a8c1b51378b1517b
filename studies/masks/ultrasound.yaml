# Breast ultrasound from three real sources: site-1 is Cairo, site-2 Ciudad Real, and site-3 Poland.
name: ultrasound
task: segmentation
method: lockstep
model: {name: unet, arguments: {width: 8}}
images: {size: 48, version: 1}
rounds: 600
local: {batch_size: 4, clip: null}
server: {optimizer: adamw, lr: 0.01}
simulate:
  data: {kind: sheet, path: ultrasound_site.yaml}
  sites: 3
  partition: {kind: column, column: site}
evaluation: {split: by_id}
