# Breast ultrasound from three real sources: site-1 is Cairo, site-2 Ciudad Real, and site-3 Poland.
# run.py writes the site file that it reads.
name: ultrasound
task: segmentation
method: lockstep
model: {name: unet, arguments: {width: 8}}
images: {size: 48, version: 1}
rounds: 600
local: {batch_size: 4, clip: null}
simulate:
  data: {kind: sheet, path: ../../results/segmentation/ultrasound/site.yaml}
  sites: 3
  partition: {kind: column, column: site}
evaluation: {every: 600, split: by_id}
