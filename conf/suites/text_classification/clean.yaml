samples: null # a limit on the samples, which are the same for every model
seed: 0 # chooses the limited samples
