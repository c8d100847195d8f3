root: null # null: $DATA_ROOT/imagenet_r
samples: null # a limit on the images, which are the same for every model
seed: 0
