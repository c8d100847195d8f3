defaults:
  - deit_tiny
  - _self_

image_size: 32
patch_size: 8
width: 64
depth: 3
heads: 2
mlp_ratio: 2.0
drop_path: 0.0
init: torch
