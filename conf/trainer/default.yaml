# Lightning's other arguments can be set too.
accelerator: auto
devices: 1
num_nodes: 1
precision: auto # bf16-mixed on a GPU that has it, 16-mixed on an older one, and 32-true on a CPU
max_epochs: null # the task's
max_steps: null
gradient_clip_val: null
check_val_every_n_epoch: 1
log_every_n_steps: 50
