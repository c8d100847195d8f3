# @package _global_
# Segmenter with QUEST in its encoder.
defaults:
  - override /task: ade20k
  - override /attention: quest

init_from: required # a run of experiment=imagenet_quest
attention:
  decoder_layers: []
