image_size: 224 # the side of the input, in pixels
patch_size: 16 # the side of a token, in pixels
width: 192 # of a token
depth: 12 # transformer blocks
heads: 3 # in each block
mlp_ratio: 4.0 # the MLP's width over a token's
dropout: 0.0 # after the embedding, the attention and the MLP
attention_dropout: 0.0 # of the attention weights
drop_path: 0.1 # stochastic depth in the last layer; it rises from 0 in the first
init: timm # or torch, PyTorch's default, which the RPC authors used
