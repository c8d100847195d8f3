# @package _global_
# The RPC paper's baseline, SymViT-tiny, as the authors' code trains it.
defaults:
  - override /task: imagenet
  - override /attention: symmetric

data:
  pipeline: timm
model:
  init: torch
