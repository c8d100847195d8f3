# @package _global_
# The small language model as in the RPC paper: 4 iterations in layers 0 to 3.
defaults:
  - override /task: wikitext103
  - override /attention: rpc

attention:
  layers: [0, 1, 2, 3]
