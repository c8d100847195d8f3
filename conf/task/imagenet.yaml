# @package _global_
# DeiT's recipe (Touvron et al., arXiv:2012.12877), which the defaults in train.yaml already select.
task: imagenet
trainer:
  max_epochs: 300
