# @package _global_
# DeiT-tiny with Twicing in every layer.
defaults:
  - override /task: imagenet
  - override /attention: twicing

data:
  pipeline: timm
