# Hydra's basic sweeper. Under its own config, `params` could not be set on the command line.
_target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
max_batch_size: null
params: null
