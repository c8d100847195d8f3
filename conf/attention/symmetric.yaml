# Softmax with q tied to k: RPC's fair baseline.
name: symmetric
layers: all
share_qk: null # null: true, unless init_from has queries that the other layers can keep
temperature: 1.0 # divides the logits, in attention.layers
