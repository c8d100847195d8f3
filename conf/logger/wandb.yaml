name: wandb
project: robust-attention
entity: null
offline: false
