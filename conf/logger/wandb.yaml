name: wandb
project: null # null: $WANDB_PROJECT, or robust-attention
entity: null # null: $WANDB_ENTITY, or your default one
group: null # null: $WANDB_RUN_GROUP, or the sweep, if the job is part of one
offline: false # write to the run folder, for `wandb sync`
