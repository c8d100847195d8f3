root: null # a folder with a file for each split, or hf:<name>[:<config>]; null: $DATA_ROOT/<task>
train_split: train
val_split: null # null: dev, val, validation or valid
holdout: 0.0 # validate on this share of the training split, in place of val_split
text_columns: null # one column, or two for a pair; null: found by their names
label_column: null # null: found by its name
labels: null # the classes, in the order of the model's outputs; null: those of the training split
max_tokens: 128 # longer samples are cut; null: the model's limit
workers: 0 # the samples are tokenised once, at the start
