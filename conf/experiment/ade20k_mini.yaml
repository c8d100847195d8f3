# @package _global_
# Minutes on a CPU: it learns eight validation images by heart, which shows that the parts work together.
defaults:
  - override /task: ade20k
  - override /model: vit_mini
  - override /optim: small

data:
  train_split: validation
  images: 8
model:
  image_size: 64
  decoder_depth: 1
  decoder_dropout: 0.0
augment:
  scale: [0.9, 1.1]
  flip: 0.0
  photometric: false
optim:
  reference_batch: null
  warmup_epochs: 10
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 100
  log_every_n_steps: 10
