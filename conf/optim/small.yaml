defaults:
  - deit
  - _self_

lr: 2.0e-3
reference_batch: 64
warmup_epochs: 1
