# What every suite of this task has, beside its own options.
stride: null # null: the window, which is model.image_size
scales: [1.0] # multi-scale is [0.5,0.75,1,1.25,1.5,1.75]
flip: false # also score the mirror image
