# AdamW, with a linear warm-up and a cosine decay that both move at every step.
name: null # any of timm.optim.list_optimizers(); null: adamw
schedule: null # cosine, poly, tanh, step, multistep, constant, wsd or rsqrt; null: poly for sgd, and else cosine
lr: 5.0e-4 # the peak rate is lr × batch_size / reference_batch
reference_batch: 512 # null: the rate does not follow the batch
weight_decay: 0.05 # biases, norms and position embeddings get none
warmup_epochs: 5 # the rate rises linearly over them
warmup_steps: null # in place of warmup_epochs
warmup_lr: 1.0e-6 # the rate of the first step
min_lr: 1.0e-5 # the rate at the end; step, multistep and constant have none
betas: [0.9, 0.999] # for an optimiser that has them; null: its own
eps: 1.0e-8 # for an optimiser that has one; null: its own
momentum: null # for an optimiser that has one; null: 0.9
kwargs: {} # the optimiser's other arguments, as optim.kwargs.<name>
power: null # of poly; null: 0.9
decay_epochs: null # step: between two decays (90). wsd, rsqrt: of the final decay, or below 1 its share (0.2)
decay_milestones: null # multistep: the epochs of the decays; null: [90, 180, 270]
decay_rate: null # step, multistep: the factor at each decay; null: 0.1
