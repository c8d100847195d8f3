# @package _global_
# DeiT-tiny with Elliptical attention in layers 1 to 11.
defaults:
  - override /task: imagenet
  - override /attention: elliptical

data:
  pipeline: timm
