name: softmax
layers: all # those that have the variant, as a list or all; the others have softmax
share_qk: false # true ties the queries to the keys
