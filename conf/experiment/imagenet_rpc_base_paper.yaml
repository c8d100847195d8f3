# @package _global_
# RPC-SymViT-base as in the final paper: 2 iterations in every layer.
defaults:
  - override /task: imagenet
  - override /attention: rpc
  - override /model: deit_base

data:
  pipeline: timm
model:
  init: torch
trainer:
  gradient_clip_val: 1.0
attention:
  layers: all
  iterations: 2
