context: 256 # the most tokens that it reads at once
width: 128
depth: 16
heads: 8
mlp_ratio: 16.0
dropout: 0.1
attention_dropout: 0.0
cutoffs: [20000, 40000, 200000] # of the adaptive softmax; those beyond the vocabulary are dropped
