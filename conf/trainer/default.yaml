# Lightning's other arguments can be set too.
accelerator: auto # or cpu, gpu
devices: 1 # on each node
num_nodes: 1 # machines
precision: auto # bf16-mixed on a GPU that has it, 16-mixed on an older one, and 32-true on a CPU
max_epochs: null # training ends at this or at max_steps, whichever comes first
max_steps: null # optimiser steps
gradient_clip_val: null # the gradient's largest norm
check_val_every_n_epoch: 1 # validate this often, and at the end
log_every_n_steps: 50 # optimiser steps between two rows of the curves
