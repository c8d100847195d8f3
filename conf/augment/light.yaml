# For runs of a few epochs, which strong augmentation only slows down.
crop_scale: [0.7, 1.0]
flip: 0.5
rand_augment: null
color_jitter: 0.0
erasing: 0.0
mixup: 0.0
cutmix: 0.0
label_smoothing: 0.1
repeats: 1
