# A run makes its own folder, so Hydra writes nothing, unless one of its own sweepers or launchers is used.
defaults:
  - _self_
  - override /hydra/sweeper@_global_.hydra.sweeper: grid

run:
  dir: .
sweep:
  dir: ${runs_root}/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
  subdir: .
output_subdir: null
