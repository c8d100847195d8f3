# AdamW at a small rate, with a linear decay: the usual way to fine-tune BERT.
defaults:
  - deit
  - _self_

schedule: poly
power: 1.0
lr: 3.0e-5
reference_batch: null
weight_decay: 0.01
warmup_epochs: 0.1
warmup_lr: 0.0
min_lr: 0.0
