defaults:
  - deit_tiny
  - _self_

width: 384
heads: 6
