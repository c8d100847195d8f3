# RPC-Attention with its published settings (docs/attention.md).
layers: [0]
share_qk: true
iterations: 4
lam: 4.0 # inf switches shrinkage off
threshold: released # or pcp
backend: auto # or reference, triton
