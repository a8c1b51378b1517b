# Lockstep trains a U-Net to find discs on noise, at three sites whose images differ. It makes its own data.
name: segmentation
task: segmentation
method: lockstep
model: {name: unet, arguments: {width: 8}}
rounds: 150
local: {batch_size: 8, optimizer: adamw, lr: 0.01}
simulate: {sites: 3, appearance: {contrast: 0.3, noise: 0.05}}
