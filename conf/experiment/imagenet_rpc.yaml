# @package _global_
# RPC-SymViT-tiny as the authors' code trains it: 4 iterations in the first layer.
defaults:
  - override /task: imagenet
  - override /attention: rpc

data:
  pipeline: timm
model:
  init: torch
