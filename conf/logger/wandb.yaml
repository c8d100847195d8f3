name: wandb
project: robust-attention
entity: null
group: null # null: the sweep, if the job is part of one
offline: false
