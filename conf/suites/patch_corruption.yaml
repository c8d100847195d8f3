shares: [0.05, 0.1, 0.2, 0.3, 0.5] # of the patches that are replaced
fills: [noise, zeros, other_image] # what replaces them
patch_size: null # null: the model's, or 16 if it has none
samples: null # a limit on the images, which are the same for every model
seed: 0
