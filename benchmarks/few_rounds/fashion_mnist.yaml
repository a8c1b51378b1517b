# Five sites of two classes each. Nothing is said of the optimiser.
rounds: 40
images: {size: 14}
simulate:
  data: {kind: idx, path: ../../data/fashion-mnist}
  sites: 5
  partition: {kind: labels}
evaluation: {every: 1000}
