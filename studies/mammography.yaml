# Three hospitals train one ResNet-18 on their own mammograms. No path of theirs is here: each has a site file.
# These settings are a starting point. They have not been tuned on full mammograms.
name: mammography
sites: [hospital-a, hospital-b, hospital-c]   # with three or more, the server sees only their sum
classes: [benign, malignant]
images: {kind: mammogram, size: [1024, 640]}
method: {name: lockstep}               # or bn_scaffold, with local.steps, where a round trip a step is too slow
model: {name: resnet18, pretrained: timm/resnet18.a1_in1k}
compression: {rank: 48}                # about 2 MB a step each way, in place of 45
rounds: 5000
local:
  batch_size: 16
  augment: medical
  balance: sampling                    # with 2% positives, most batches of 16 would otherwise hold none
evaluation:
  positive_class: malignant
  specificity: 0.9                     # the threshold is fixed here, on validation data
  # level: breast                      # needs each image's side, from its header or the sheet
  # subgroups: [age, density, vendor]
federation: {round_timeout: 7200}      # the first request includes the check, unless the cache is already full
