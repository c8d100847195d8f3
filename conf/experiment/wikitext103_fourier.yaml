# @package _global_
# The small language model with Fourier attention. Add attention.eps=1e-6 for the authors' normalisation.
defaults:
  - override /task: wikitext103
  - override /attention: fourier

attention:
  r: 2.0
