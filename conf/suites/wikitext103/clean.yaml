context: null # null: the model's
stride: null # null: disjoint segments; 1 is the published sliding window
samples: null # a limit: the first so many tokens
seed: 0 # every suite takes one; clean text draws nothing from it
