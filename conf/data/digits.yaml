defaults:
  - imagenet
  - _self_

source: digits
crop_fraction: 1.0
