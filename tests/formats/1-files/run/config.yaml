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
batch_size: 2
max_device_batch: 256
activation_checkpointing: false
compile: auto
diagnostics: false
ema:
  enabled: false
  decay: 0.99996
plugins: []
suite: clean
suites: {}
run_dir: 1-files/run
runs_root: runs
checkpoint_minutes: 30
keep_every: null
model:
  image_size: 8
  patch_size: 4
  width: 8
  depth: 1
  heads: 1
  mlp_ratio: 4.0
  dropout: 0.0
  attention_dropout: 0.0
  drop_path: 0.1
  init: timm
data:
  source: files
  root: /tmp/formats/1-files/opaque
  train_split: train
  val_split: null
  classes: null
  fraction: 1.0
  holdout: 0.0
  crop_fraction: 0.875
  pipeline: timm
  workers: auto
augment:
  crop_scale:
  - 0.08
  - 1.0
  flip: 0.5
  rand_augment: rand-m9-mstd0.5-inc1
  color_jitter: 0.0
  erasing: 0.25
  mixup: 0.8
  cutmix: 1.0
  label_smoothing: 0.1
  repeats: 3
optim:
  lr: 0.0005
  reference_batch: 512
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  warmup_epochs: 5
  warmup_steps: null
  warmup_lr: 1.0e-06
  min_lr: 1.0e-05
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: auto
  max_epochs: 300
  max_steps: 2
  gradient_clip_val: null
  check_val_every_n_epoch: 1
  log_every_n_steps: 50
logger:
  name: csv
task: imagenet
