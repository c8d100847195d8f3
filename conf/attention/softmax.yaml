layers: all
share_qk: false
