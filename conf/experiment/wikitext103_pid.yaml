# @package _global_
# The small language model as PIDformer.
defaults:
  - override /task: wikitext103
  - override /attention: pid

attention:
  p: 0.4
  i: 0.5
  d: 0.1
  beta: 0.3
