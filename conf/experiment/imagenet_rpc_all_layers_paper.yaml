# @package _global_
# RPC-SymViT-tiny with 2 iterations in every layer, at the λ of its paper.
defaults:
  - override /task: imagenet
  - override /attention: rpc

data:
  pipeline: timm
model:
  init: torch
attention:
  layers: all
  iterations: 2
  lam: 3.0
