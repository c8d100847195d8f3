# @package _global_
# DeiT-tiny with ProAttention at its published defaults. Its authors put it into trained models.
defaults:
  - override /task: imagenet
  - override /attention: pro

data:
  pipeline: timm
