# @package _global_
# DeiT-tiny with Fourier attention. Add attention.eps=1e-6 for the authors' normalisation.
defaults:
  - override /task: imagenet
  - override /attention: fourier

data:
  pipeline: timm
