# SGD with Nesterov momentum. The rate is (lr − min_lr) × (1 − step / steps)^power + min_lr.
defaults:
  - deit
  - _self_

name: sgd
lr: 1.0e-3
reference_batch: null
weight_decay: 0.0
warmup_epochs: 0
betas: null
eps: null
