# @package _global_
# The authors' Segmenter: Elliptical attention in the encoder, and symmetric softmax in the decoder.
defaults:
  - override /task: ade20k
  - override /attention: elliptical

init_from: required # a run of experiment=imagenet_elliptical
attention:
  decoder_layers: []
  decoder_share_qk: true
trainer:
  precision: 32-true
