# @package _global_
# The small language model with NeuTRENO.
defaults:
  - override /task: wikitext103
  - override /attention: neutreno

attention:
  lam: 0.4
