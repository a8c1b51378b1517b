# The worst case: one step on one mammogram patch. Audit it with --site-file studies/privacy/cbis_site.yaml.
name: mammogram_one_image
method: fedavg
model: small_cnn
local: {steps: 1, batch_size: 1, clip: null}
sites: [hospital-a, hospital-b]
images: {size: 64}
evaluation: {split: by_id}
