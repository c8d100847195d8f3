# @package _global_
# DistilBERT on IMDB, with RPC switched on for fine-tuning as in its paper: 2 iterations in every layer.
defaults:
  - override /task: text_classification
  - override /attention: rpc

data:
  root: ${oc.env:DATA_ROOT,data}/imdb
  val_split: test # IMDB has no validation split.
  max_tokens: 512
attention:
  layers: all
  iterations: 2
  queries: true
