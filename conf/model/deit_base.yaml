defaults:
  - deit_tiny
  - _self_

width: 768
heads: 12
