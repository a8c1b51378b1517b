# MRI crops of one source, dealt to three sites. The last has half the contrast, and noise.
name: hippocampus
task: segmentation
method: lockstep
model: {name: unet, arguments: {width: 8}}
images: {kind: volume, spacing: 2, size: [16, 24, 16], version: 1}
rounds: 400
local: {batch_size: 2, clip: null}
server: {optimizer: adamw, lr: 0.01}
simulate:
  data: {kind: sheet, path: hippocampus_site.yaml}
  sites: 3
  appearance: {contrast: 0.5, noise: 0.05}
evaluation: {split: by_id}
