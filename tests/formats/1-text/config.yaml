attention:
  name: rpc
  layers: all
  share_qk: true
  iterations: 4
  lam: 4.0
  threshold: released
  backend: auto
seed: 0
batch_size: 4
max_device_batch: 256
ema:
  enabled: false
  decay: 0.99996
suite: clean
suites: {}
run_dir: 1-text
runs_root: runs
checkpoint_minutes: 30
model:
  context: 8
  width: 8
  depth: 1
  heads: 1
  mlp_ratio: 2.0
  dropout: 0.1
  attention_dropout: 0.0
  cutoffs:
  - 10
  - 20
data:
  root: text
  train_split: train
  val_split: null
  test_split: test
  workers: 0
optim:
  lr: 0.003
  reference_batch: null
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  warmup_epochs: 0
  warmup_steps: 50
  warmup_lr: 0.0
  min_lr: 0.0
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: auto
  max_epochs: null
  max_steps: 60
  gradient_clip_val: 0.25
  check_val_every_n_epoch: 1
  log_every_n_steps: 50
logger:
  name: csv
task: wikitext103
