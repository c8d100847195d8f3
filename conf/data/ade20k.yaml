root: null # ADEChallengeData2016, its parent, a folder of parquet files, or hf:<name>; null: $DATA_ROOT/<task>
train_split: training
val_split: null # null: validation
holdout: 0.0 # validate on this share of the training split, in place of val_split
images: null # at most so many of each split
classes: null # the name of each value in the masks from 0, a file of those, or ade20k; null: ADE20K's for its files, or else class_names.txt
ignore_label: null # the value of pixels that are neither learnt nor scored, in masks of your own
workers: auto # for each device
