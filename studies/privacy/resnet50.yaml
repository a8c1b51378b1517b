# The FedMix authors' trial: a pretrained ResNet-50 and three CIFAR-10 images, for 8,000 iterations.
#
#   silonorm audit studies/privacy/resnet50.yaml --classes frog,ship,truck --compare none \
#       --iterations 8000 --restarts 1 --minutes 600
name: resnet50_three_images
method: fedavg
model: {name: resnet50, pretrained: timm/resnet50.a1_in1k}
local: {steps: 1, batch_size: 3, lr: 0.01, clip: null}
simulate:
  data: {kind: folder, path: ../../data/cifar10}
  sites: 2
  partition: {kind: iid}
