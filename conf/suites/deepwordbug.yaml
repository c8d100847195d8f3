max_edits: 30 # a limit on the edit distance from the sentence; one or a list
samples: null # a limit on the samples, which are the same for every model
seed: 0
