# All of MNIST with ResNet-18, for a GPU; not run. The data set is the BN-SCAFFOLD paper's, the other settings ours.
model: {name: resnet18, stem: small}
rounds: 1000
local: {steps: 10, batch_size: 128, lr: 0.03, weight_decay: 0.0005, warmup_rounds: 50, augment: none}
simulate:
  data: {kind: torchvision, name: MNIST, path: ../../data/torchvision}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 50}
