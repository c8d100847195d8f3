defaults:
  - deit_tiny
  - _self_

image_size: 64
patch_size: 8
width: 96
depth: 3
mlp_ratio: 2.0
drop_path: 0.0
init: torch
