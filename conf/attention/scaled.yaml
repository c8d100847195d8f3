name: scaled
layers: all
share_qk: null
form: scalar # of the scaling: scalar or matrix
