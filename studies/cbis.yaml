# CBIS-DDSM mass patches at three simulated hospitals that differ in breast density, each with a site file.
# docs/results/mammography.md says how to make the sites.
#   silonorm run studies/cbis.yaml --site-configs data/cbis_sites --set method.name=fedavg
name: cbis
sites: [dense, fatty, scattered]
classes: [benign, malignant]
images: {kind: plain, size: 64}
method: {name: bn_scaffold}
model: {name: resnet18, pretrained: timm/resnet18.a1_in1k, freeze: [conv1, bn1, layer1]}
rounds: 10
local: {steps: 10, batch_size: 32, lr: 0.01, momentum: 0.9, warmup_rounds: 1, augment: medical, clip: null}
evaluation: {every: 2, select_by: auc, positive_class: malignant, specificity: 0.9, keep: best, split: by_id}
privacy: {secure: false}
