# @package _global_
# Segmenter's recipe (Strudel et al., arXiv:2105.05633). It starts from an ImageNet run: add init_from=<run>.
defaults:
  - override /data: ade20k
  - override /augment: segmenter
  - override /optim: segmenter

task: ade20k
batch_size: 8
model:
  image_size: 512 # of a training crop and a window
  decoder_depth: 2 # blocks of the mask transformer
  decoder_dropout: 0.1 # in the mask transformer
attention:
  decoder_layers: null # null: the variant's default; [] for none
  decoder_share_qk: null # null: as share_qk
trainer:
  max_epochs: 64
  check_val_every_n_epoch: 2
