# @package _global_
# DeiT-tiny as PIDformer.
defaults:
  - override /task: imagenet
  - override /attention: pid

data:
  pipeline: timm
attention:
  p: 0.8
  i: 0.5
  d: 0.05
  beta: 0.1
