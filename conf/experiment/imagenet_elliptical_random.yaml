# @package _global_
# Elliptical attention's control: a random metric.
defaults:
  - override /task: imagenet
  - override /attention: elliptical

data:
  pipeline: timm
attention:
  metric: random
