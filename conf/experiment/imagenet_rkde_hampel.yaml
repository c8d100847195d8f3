# @package _global_
# DeiT-tiny with RKDE under Hampel's loss.
defaults:
  - override /task: imagenet
  - override /attention: rkde

data:
  pipeline: timm
attention:
  loss: hampel
  a: 0.2
