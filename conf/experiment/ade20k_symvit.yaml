# @package _global_
# The baseline of the RPC authors' Segmenter.
defaults:
  - override /task: ade20k
  - override /attention: symmetric

init_from: required # a run of experiment=imagenet_symvit
trainer:
  precision: 32-true
