# @package _global_
# DeiT-tiny with the scalar form of Scaled attention, started as the authors' other models are.
defaults:
  - override /task: imagenet
  - override /attention: scaled

data:
  pipeline: timm
model:
  init: torch
