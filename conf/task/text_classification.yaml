# @package _global_
# Fine-tunes a model of Hugging Face on sentences or pairs.
defaults:
  - override /model: hf
  - override /data: text_classification
  - override /augment: null
  - override /optim: finetune

task: text_classification
init_from: hf/distilbert/distilbert-base-uncased
batch_size: 32
compile: false # auto, true or graphs; each batch has a length of its own, so it is off
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
