# @package _global_
# The final paper's asymmetric RPC: DeiT-tiny with its queries, and 4 iterations in layer 0.
defaults:
  - override /task: imagenet
  - override /attention: rpc

data:
  pipeline: timm
model:
  init: torch
attention:
  queries: true
