# @package _global_
# Minutes on a CPU, for a corpus of about 200,000 tokens.
defaults:
  - override /task: wikitext103
  - override /model: lm_mini

batch_size: 32
optim:
  lr: 3.0e-3
  warmup_steps: 50
trainer:
  max_steps: 800
