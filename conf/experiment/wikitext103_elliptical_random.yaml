# @package _global_
# Elliptical attention's control: a random metric.
defaults:
  - override /task: wikitext103
  - override /attention: elliptical

attention:
  metric: random
