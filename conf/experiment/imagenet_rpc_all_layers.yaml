# @package _global_
# RPC-SymViT-tiny with 2 iterations in every layer, as in the authors' attack scripts.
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
