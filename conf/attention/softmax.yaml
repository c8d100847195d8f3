name: softmax
layers: all # those that have the variant, as a list or all; the rest have attention.others, by default softmax
share_qk: null # true ties the queries to the keys in every layer; null: as the variant usually has it
