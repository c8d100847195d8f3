name: elliptical
layers: all # all but layer 0, which has no earlier values
share_qk: false
scale: null # null: 1/√D; the authors' language model has 1
