# @package _global_
# Tunes an image task on a holdout of its training images. It needs `pip install 'robust-attention[optuna]'`.
defaults:
  - override /hydra/sweeper: optuna

data:
  holdout: 0.1

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize # a job returns its last val/top1
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0 # a trial that diverges does not end the search
    sampler:
      seed: 0 # the same command then repeats its trials, and finds the finished ones
    params:
      optim.lr: tag(log, interval(1e-4, 1e-2))
      optim.weight_decay: interval(0.0, 0.2)
