# @package _global_
# Minutes on a CPU, for about ten classes of 64 px images.
defaults:
  - override /task: imagenet
  - override /model: vit_mini
  - override /augment: light
  - override /optim: small

batch_size: 64
data:
  crop_fraction: 1.0
optim:
  lr: 1.5e-3
trainer:
  max_epochs: 6
  log_every_n_steps: 13
