name: elliptical
layers: all # all but layer 0, which has no earlier values
share_qk: null
scale: null # null: 1/√D; the authors' language model has 1
# metric: estimated # or random, the paper's control
