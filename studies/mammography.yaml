# Three hospitals train one ResNet-18 on their own mammograms. No path of theirs is here: each has a site file.
# These settings are a starting point. They have not been tuned on full mammograms.
name: mammography
sites: [hospital-a, hospital-b, hospital-c]
classes: [benign, malignant]
images: {kind: mammogram, size: [1024, 640]}
method: {name: bn_scaffold}
model:
  name: resnet18                       # or densenet121
  # Recommended, and left out here only because the weights are a separate download:
  # pretrained: ../data/resnet18.safetensors
  # freeze: [conv1, bn1, layer1]
rounds: 100
local:
  steps: 50
  batch_size: 16
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0001
  augment: medical
  balance: sampling                    # with 2% positives, most batches of 16 would otherwise hold none
evaluation:
  select_by: auc
  positive_class: malignant
  specificity: 0.9
federation: {round_timeout: 7200}      # the first request includes the check, unless the cache is already full
