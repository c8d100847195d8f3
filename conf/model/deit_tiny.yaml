image_size: 224
patch_size: 16
width: 192
depth: 12
heads: 3
mlp_ratio: 4.0
dropout: 0.0
attention_dropout: 0.0
drop_path: 0.1 # in the last layer; it rises from 0 in the first
init: timm # or torch, PyTorch's default, which the RPC authors used
