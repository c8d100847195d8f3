defaults:
  - _self_
  - logger: csv # tensorboard and wandb also get the scores and pictures
  - hydra/quiet@hydra: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: ??? # a run folder, a checkpoint, timm/<name>, hf/<name>, a folder of runs, a glob, or a list of those
weights: raw # or ema
expected_task: null # or task=...; the task comes from the checkpoint, and must agree with this

plugins: [] # Python files that register variants, tasks, backbones or suites of your own
suite: clean # one or a list
suites: {} # suites.<name>.<option>; the defaults are the training run's, then those in conf/suites/
seed: null # if given, every suite's seed

data: # null: as in training
  root: null # the data to score on
  val_split: null # the split to score
  test_split: null # text only
  holdout: null # 0 scores the validation split of a run that held out a part of train
  exif_rotation: null # image classification only
  images: null # segmentation only: a number, or all
  classes: null # segmentation only: the name of each value in the masks
  ignore_label: null # segmentation only: the value of pixels that are not scored
  workers: auto # loader processes for each device
  text_columns: null # text classification only; null: found by their names
  label_column: null # text classification only
  labels: null # text classification only: the data's label for each of the model's outputs, in their order
  max_tokens: null # text classification only: longer samples are cut
attention: # attention.<option> changes an option of the checkpoint's variant
  name: null # attention=<name> puts another variant into the checkpoint; null: the one that it has
  backend: auto # or reference, triton; for a variant that has a kernel

batch_size: 128 # on each device
trainer:
  accelerator: auto # or cpu, gpu
  devices: 1 # on each node
  num_nodes: 1 # machines
  precision: 32-true # tf32 and bf16-mixed use a GPU's tensor cores; each is recorded with the score

run_dir: null # null: the checkpoint's own run folder
runs_root: runs # where a published model's scores go
