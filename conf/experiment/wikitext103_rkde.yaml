# @package _global_
# The small language model with RKDE under Huber's loss, strictly causal.
defaults:
  - override /task: wikitext103
  - override /attention: rkde

attention:
  loss: huber
  a: 0.4
