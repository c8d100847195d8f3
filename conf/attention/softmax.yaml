name: softmax
layers: all # those that have the variant, as a list or all; null: the variant's usual ones
share_qk: null # true ties the queries to the keys in every layer; null: as the variant usually has it
# others: null # the variant in the other layers; null: softmax
