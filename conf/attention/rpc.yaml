# RPC-Attention with its published settings (docs/attention.md).
layers: [0]
share_qk: null # null: true, unless init_from has queries that the other layers can keep
iterations: 4
lam: 4.0 # inf switches shrinkage off
threshold: released # or pcp
backend: auto # or reference, triton
