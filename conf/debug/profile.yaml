# @package _global_
# Where the time of 50 steps goes.
trainer:
  max_steps: 50
  profiler: simple
