# Fashion-MNIST cut into sites with very different mixes of classes. The batches are small so that 100 sites are quick.
rounds: 30
local: {steps: 5, batch_size: 8, lr: 0.03, warmup_rounds: 3, clip: null}
images: {size: 14}
simulate:
  data: {kind: idx, path: ../../data/fashion-mnist}
  sites: 10
  partition: {kind: dirichlet, alpha: 0.1}
evaluation: {every: 1000, replicates: 100, select_by: accuracy}
