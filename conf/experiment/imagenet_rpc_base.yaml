# @package _global_
# RPC-SymViT-base as the authors' code trains it.
defaults:
  - override /task: imagenet
  - override /attention: rpc
  - override /model: deit_base

data:
  pipeline: timm
model:
  init: torch
attention:
  iterations: 1
trainer:
  gradient_clip_val: 1.0
