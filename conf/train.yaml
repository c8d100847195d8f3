# Later entries win: a task picks its recipe, an experiment changes it, and the command line has the last word.
defaults:
  - _self_
  - hydra/quiet@hydra: default
  - optional attention: rpc # A variant needs no file: its options come from its class.
  - model: deit_tiny
  - data: imagenet
  - augment: deit
  - optim: deit
  - trainer: default
  - logger: csv
  - task: digits
  - experiment: null
  - debug: null
  - hparams_search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

attention:
  name: ${hydra:runtime.choices.attention} # the variant, which attention=<name> chooses
task: ??? # names the folder of its runs; task=<name> chooses it

seed: 0 # of the weights, the order of the samples and their augmentation
init_from: null # a run, a checkpoint, timm/<name> or hf/<name>; or a folder of runs, for the one of this variant and seed
resume_from: null # a checkpoint of this run, for when its last.ckpt is missing or damaged
allow_changed: [] # code, data or both: go on with a run although that has changed since it began
init_state: weights # or all: also its optimiser, moving average and step
batch_size: 1024 # over all devices and accumulation steps
max_device_batch: 256 # a device accumulates gradients above this
activation_checkpointing: false # less memory, for a second forward pass
compile: auto # true, false, or graphs: with CUDA graphs; auto is true on CUDA from sm_80 on
diagnostics: false # log the projection loss and the shrinkage share of each layer, at every validation
ema:
  enabled: false # keep a moving average of the weights, which weights=ema scores
  decay: 0.99996 # of that average, at each step
adversarial:
  eps: null # train an image classifier on attacked images, within this L∞ budget in pixels, such as 4/255
  steps: null # of that attack; null: 2
  warmup_epochs: null # the budget rises linearly over them; null: half of the run
  val_steps: null # of the attack that gives val/robust_top1; null: 10
  monitor: null # chooses best.ckpt: val/top1 or val/robust_top1; null: the latter

callbacks: {} # Lightning callbacks: +callbacks.<name>._target_=<class>, and its arguments beside that
plugins: [] # Python files that register variants, tasks, backbones or suites of your own
suite: clean # one or a list, scored after training; clean always is
eval_precision: 32-true # of that scoring; tf32 and bf16-mixed use a GPU's tensor cores
suites: {} # suites.<name>.<option>; the defaults are in conf/suites/

run_dir: null # null: <runs_root>/<task>/<settings>-<hash>/seed<k>
runs_root: runs # the folder of all runs
checkpoint_minutes: 30 # last.ckpt is saved this often, and after each epoch
keep_every: null # also keep the checkpoint of every so many epochs
