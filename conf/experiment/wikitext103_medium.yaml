# @package _global_
# The medium language model of the Elliptical Attention and FourierFormer papers.
defaults:
  - override /task: wikitext103
  - override /model: lm_medium

batch_size: 56
trainer:
  max_steps: 400000
