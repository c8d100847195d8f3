layers: all
share_qk: false
form: scalar # or matrix
