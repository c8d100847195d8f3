defaults:
  - lm_small
  - _self_

context: 384
width: 256
mlp_ratio: 8.0
