# Five sites of one class each. Nothing is said of the optimiser.
simulate:
  data: {kind: npz, path: ../../data/chest_xrays/pneumoniamnist_balanced.npz}
  sites: 5
  partition: {kind: labels, classes_per_site: 1}
evaluation: {every: 1000}
