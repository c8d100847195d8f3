rate: 0.015 # of each line, rounded down, but at least one word; one or a list
context: null # null: the model's
stride: null # null: disjoint segments; 1 is the published sliding window
samples: null # a limit: the first so many tokens
seed: 0
