# A mirrored digit is no digit.
defaults:
  - light
  - _self_

crop_scale: [0.85, 1.0]
flip: 0.0
