# @package _global_
# A minute on a laptop, with no download.
defaults:
  - override /model: vit_digits
  - override /data: digits
  - override /augment: digits
  - override /optim: small

task: digits
batch_size: 64
trainer:
  max_epochs: 25
  log_every_n_steps: 11
