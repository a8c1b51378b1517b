# All of CIFAR-10 at 20 sites, the most in the FedBPS paper, for a GPU; not run. The other settings are ours.
method: {name: fedbps, share: auto}
model: {name: resnet18, stem: small}
rounds: 200
local: {epochs: 1, batch_size: 32, lr: 0.03, momentum: 0.9, weight_decay: 0.0005, augment: natural}
simulate:
  data: {kind: torchvision, name: CIFAR10, path: ../../data/torchvision}
  sites: 20
  partition: {kind: dirichlet, alpha: 0.5}
evaluation: {every: 10}
