# @package _global_
# The small language model with RKDE under Hampel's loss, strictly causal.
defaults:
  - override /task: wikitext103
  - override /attention: rkde

attention:
  loss: hampel
  a: 0.4
