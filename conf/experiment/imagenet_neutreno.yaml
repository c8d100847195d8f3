# @package _global_
# DeiT-tiny with NeuTRENO.
defaults:
  - override /task: imagenet
  - override /attention: neutreno

data:
  pipeline: timm
attention:
  lam: 0.6
