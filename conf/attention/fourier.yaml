name: fourier
layers: all
share_qk: null
r: 1.0 # R's first value; the authors' language model has 2
per_feature: false # one R for each of a head's features, in place of one for the layer
eps: 0.0 # the authors' 1e-6 switches heads off
backend: auto # or reference, triton
