# @package _global_
# Segmenter with NeuTRENO in its encoder.
defaults:
  - override /task: ade20k
  - override /attention: neutreno

init_from: required # a run of experiment=imagenet_neutreno
attention:
  decoder_layers: []
  lam: 0.6
