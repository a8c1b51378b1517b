# Two sites with a planted shortcut. run.py writes the site file that it reads.
name: shortcut
simulate:
  data: {kind: sheet, path: ../../results/shortcut/corner/inside.yaml}
  sites: 2
  partition: {kind: column, column: site}
method: lockstep
classes: [t-shirt, shirt]
images: {kind: plain, size: 28}
model: small_cnn
rounds: 200
local: {batch_size: 32, warmup_rounds: 10, clip: null}
evaluation: {every: 200, select_by: auc, positive_class: shirt}
