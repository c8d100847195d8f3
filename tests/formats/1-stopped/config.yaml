attention:
  name: rpc
  layers: all
  share_qk: true
  iterations: 4
  lam: 4.0
  threshold: released
  backend: auto
seed: 0
init_from: null
init_state: weights
batch_size: 64
max_device_batch: 256
activation_checkpointing: false
compile: auto
diagnostics: false
ema:
  enabled: true
  decay: 0.5
plugins: []
suite: clean
suites: {}
run_dir: 1-stopped
runs_root: runs
checkpoint_minutes: 30
keep_every: null
model:
  image_size: 8
  patch_size: 4
  width: 8
  depth: 1
  heads: 1
  mlp_ratio: 2.0
  dropout: 0.0
  attention_dropout: 0.0
  drop_path: 0.0
  init: torch
data:
  source: digits
  root: null
  train_split: train
  val_split: null
  classes: null
  fraction: 1.0
  holdout: 0.0
  crop_fraction: 1.0
  pipeline: timm
  workers: auto
augment:
  crop_scale:
  - 0.85
  - 1.0
  flip: 0.0
  rand_augment: null
  color_jitter: 0.0
  erasing: 0.0
  mixup: 0.0
  cutmix: 0.0
  label_smoothing: 0.1
  repeats: 1
optim:
  lr: 0.002
  reference_batch: 64
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  warmup_epochs: 1
  warmup_steps: null
  warmup_lr: 1.0e-06
  min_lr: 1.0e-05
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: auto
  max_epochs: 25
  max_steps: 6
  gradient_clip_val: null
  check_val_every_n_epoch: 1
  log_every_n_steps: 1
logger:
  name: csv
task: digits
