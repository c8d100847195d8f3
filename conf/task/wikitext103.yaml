# @package _global_
# The small language model of the Elliptical Attention and FourierFormer papers, as their code trains it.
defaults:
  - override /model: lm_small
  - override /data: wikitext103
  - override /augment: null
  - override /optim: lm

task: wikitext103
batch_size: 96
trainer:
  max_steps: 500000
  gradient_clip_val: 0.25
