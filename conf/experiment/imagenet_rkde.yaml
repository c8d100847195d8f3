# @package _global_
# DeiT-tiny with RKDE under Huber's loss.
defaults:
  - override /task: imagenet
  - override /attention: rkde

data:
  pipeline: timm
attention:
  loss: huber
  a: 0.2
