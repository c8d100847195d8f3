root: null # a folder, or hf:<name>[:<config>]; null: $DATA_ROOT/<task>
train_split: train
val_split: null # null: valid, validation or val
test_split: test # the one that is scored
workers: 0 # a batch is a few slices of one array
