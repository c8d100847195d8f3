# @package _global_
# The baseline of ade20k_elliptical, whose decoder is symmetric too.
defaults:
  - override /task: ade20k
  - override /attention: softmax

init_from: required # a run of task=imagenet attention=softmax
attention:
  decoder_share_qk: true
trainer:
  precision: 32-true
