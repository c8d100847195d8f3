# @package _global_
# Minutes on a laptop's CPU. It was tuned for softmax, on data.holdout=0.1.
defaults:
  - override /task: cifar10
  - override /augment: light

batch_size: 128
model:
  width: 64
  heads: 2
  drop_path: 0.0
augment:
  crop_scale: [1.0, 1.0]
optim:
  name: muon
  lr: 6.0e-3
  reference_batch: null
  warmup_epochs: 0.2
  betas: [0.9, 0.95]
trainer:
  max_epochs: 4
  precision: 32-true # bf16-mixed is faster on a CPU that has avx512_bf16 or amx_bf16
