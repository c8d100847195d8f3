name: scaled
layers: all
share_qk: false
form: scalar # of the scaling: scalar or matrix
