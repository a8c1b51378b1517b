# MRI crops of one source, dealt to three sites. The last has half the contrast, and noise.
# run.py writes the site file that it reads.
name: hippocampus
task: segmentation
method: lockstep
model: {name: unet, arguments: {width: 8}}
images: {kind: volume, spacing: 2, size: [16, 24, 16], version: 1}
rounds: 400
local: {batch_size: 2, clip: null}
simulate:
  data: {kind: sheet, path: ../../results/segmentation/hippocampus/site.yaml}
  sites: 3
  appearance: {contrast: 0.5, noise: 0.05}
evaluation: {every: 400, split: by_id}
