# Adam, at a rate that does not follow the batch.
defaults:
  - deit
  - _self_

lr: 2.5e-4
reference_batch: null
weight_decay: 0.0
warmup_epochs: 0
warmup_steps: 2000
warmup_lr: 0.0
min_lr: 0.0
