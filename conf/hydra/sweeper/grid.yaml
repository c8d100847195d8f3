# Hydra's basic sweeper, which it extends to compose large sweeps sooner.
_target_: hydra_plugins.robust_attention_launcher.GridSweeper
max_batch_size: null
params: null
