attention:
  name: rpc
  layers: all
  share_qk: true
  iterations: 4
  lam: 4.0
  threshold: released
  backend: auto
  decoder_layers:
  - 0
  decoder_share_qk: true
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
run_dir: 1-segmentation/run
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
  decoder_depth: 2
  decoder_dropout: 0.1
data:
  root: /tmp/formats/1-segmentation/data
  train_split: training
  val_split: null
  images: null
  workers: auto
augment:
  scale:
  - 0.5
  - 2.0
  largest_class_share: 0.75
  flip: 0.5
  photometric: true
optim:
  name: sgd
  lr: 0.001
  reference_batch: null
  momentum: 0.9
  power: 0.9
  weight_decay: 0.0
  warmup_epochs: 0
  warmup_steps: null
  warmup_lr: 1.0e-06
  min_lr: 1.0e-05
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: auto
  max_epochs: 64
  max_steps: 4
  gradient_clip_val: null
  check_val_every_n_epoch: 2
  log_every_n_steps: 50
logger:
  name: csv
task: ade20k
