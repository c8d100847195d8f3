# RPC-Attention with its published settings (docs/attention.md).
name: rpc
layers: [0]
share_qk: null # null: true, unless init_from has queries that the other layers can keep
iterations: 4 # of robust PCA, in each layer
lam: 4.0 # weighs the sparse part; inf switches shrinkage off
threshold: released # the shrinkage threshold's formula: the authors' released one, or pcp
backend: auto # or reference, triton
# queries: false # true gives the asymmetric form, which keeps its queries
