# A classifier of Hugging Face, of images or text. init_from=hf/<name> chooses this file.
defaults:
  - _self_
  - override /attention@_global_.attention: softmax

backbone: hf # the class that model=<name> has chosen
source: null # hf/<name> or a run, which has the architecture and the tokenizer; null: init_from
image_size: null # of an image model, whose positions are then resized; null: that of its image processor
