# @package _global_
# The baseline of wikitext103_rpc: q tied to k, and softmax.
defaults:
  - override /task: wikitext103
  - override /attention: symmetric
