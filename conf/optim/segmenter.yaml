# SGD with Nesterov momentum. The rate is (lr − min_lr) × (1 − step / steps)^power + min_lr.
name: sgd
lr: 1.0e-3
reference_batch: null
momentum: 0.9
power: 0.9
weight_decay: 0.0
warmup_epochs: 0
warmup_steps: null # in place of warmup_epochs
warmup_lr: 1.0e-6
min_lr: 1.0e-5
