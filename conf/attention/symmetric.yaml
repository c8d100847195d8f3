# Softmax with q tied to k: RPC's fair baseline.
layers: all
share_qk: true
