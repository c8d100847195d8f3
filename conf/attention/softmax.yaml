name: softmax
layers: all # those that have the variant, as a list, all or last; null: the variant's usual ones
share_qk: null # true ties the queries to the keys in every layer; null: as the variant usually has it
temperature: 1.0 # divides the logits, in attention.layers
# others: null # the variant in the other layers; null: softmax
