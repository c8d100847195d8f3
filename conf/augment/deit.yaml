crop_scale: [0.08, 1.0] # the random crop's least and most share of the image
flip: 0.5 # the probability of mirroring
rand_augment: rand-m9-mstd0.5-inc1 # timm's RandAugment string, or null
color_jitter: 0.0 # DeiT asks for 0.4, which timm ignores beside RandAugment
erasing: 0.25 # the probability of random erasing
mixup: 0.8 # Mixup's alpha; 0 is off
cutmix: 1.0 # CutMix's alpha; 0 is off
label_smoothing: 0.1 # the share of a target that is spread over all classes
repeats: 3 # repeated augmentation: views of each drawn image
