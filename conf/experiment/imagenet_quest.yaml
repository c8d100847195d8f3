# @package _global_
# DeiT-tiny with QUEST.
defaults:
  - override /task: imagenet
  - override /attention: quest

data:
  pipeline: timm
