crop_scale: [0.08, 1.0]
flip: 0.5
rand_augment: rand-m9-mstd0.5-inc1
color_jitter: 0.0 # DeiT asks for 0.4, which timm ignores beside RandAugment
erasing: 0.25
mixup: 0.8
cutmix: 1.0
label_smoothing: 0.1
repeats: 3
