# @package _global_
# Segmenter with PIDformer's controller in its encoder.
defaults:
  - override /task: ade20k
  - override /attention: pid

init_from: required # a run of experiment=imagenet_pid
attention:
  decoder_layers: []
  p: 0.5
  i: 0.3
  d: 0.05
  beta: 1.0
