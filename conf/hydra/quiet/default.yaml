# A run makes its own folder, so Hydra writes nothing but a sweep's list of jobs.
defaults:
  - _self_
  - override /hydra/sweeper@_global_.hydra.sweeper: grid

run:
  dir: .
sweep:
  dir: ${runs_root}/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
  subdir: .
output_subdir: null
