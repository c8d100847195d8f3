# @package _global_
# Two steps and a few validation images, with no workers to hide a traceback.
data:
  workers: 0
trainer:
  fast_dev_run: 2
suites:
  clean:
    samples: 64
