# @package _global_
# The authors' segmentation backbone: 6 iterations in the first layer.
defaults:
  - override /task: imagenet
  - override /attention: rpc

data:
  pipeline: timm
model:
  init: torch
attention:
  iterations: 6
