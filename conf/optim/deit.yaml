# AdamW, with a linear warm-up and a cosine decay that both move at every step.
lr: 5.0e-4 # the peak rate is lr × batch_size / reference_batch
reference_batch: 512
weight_decay: 0.05
betas: [0.9, 0.999]
eps: 1.0e-8
warmup_epochs: 5
warmup_steps: null # in place of warmup_epochs
warmup_lr: 1.0e-6
min_lr: 1.0e-5
