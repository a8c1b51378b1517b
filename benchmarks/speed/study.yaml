# ResNet-18 at two sites. run.py adds random images, since speed does not depend on the pixels.
method: bn_scaffold
model: resnet18
rounds: 10
# The peers clip nothing.
local: {batch_size: 32, clip: null}
simulate:
  data: {kind: npz, path: ../../results/speed/job/images-2-32.npz, validation: 0}
  sites: 2
  partition: {kind: iid}
compute: {threads: 1}
