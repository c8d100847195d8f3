# @package _global_
# The small language model with Twicing in its last two layers.
defaults:
  - override /task: wikitext103
  - override /attention: twicing

attention:
  layers: [14, 15]
