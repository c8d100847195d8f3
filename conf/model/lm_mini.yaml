defaults:
  - lm_small
  - _self_

context: 32
width: 96
depth: 2
heads: 4
mlp_ratio: 2.0
cutoffs: [500, 2000, 6000]
