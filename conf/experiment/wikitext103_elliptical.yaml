# @package _global_
# The small language model, strictly causal. Add attention.scale=1 for the authors' temperature.
defaults:
  - override /task: wikitext103
  - override /attention: elliptical
