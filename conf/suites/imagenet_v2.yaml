root: null # null: $DATA_ROOT/imagenet_v2
samples: null # a limit on the images, which are the same for every model
seed: 0
