# @package _global_
# The RPC authors' Segmenter: 6 iterations in the first layer of the encoder and of the decoder.
defaults:
  - override /task: ade20k
  - override /attention: rpc

init_from: required # a run of experiment=imagenet_rpc_6_iterations
attention:
  iterations: 6
  decoder_layers: [0]
trainer:
  precision: 32-true
