root: null # ADEChallengeData2016, its parent, a folder of parquet files, or hf:<name>; null: $DATA_ROOT/<task>
train_split: training
val_split: null # null: validation
images: null # at most so many of each split
workers: auto # for each device
