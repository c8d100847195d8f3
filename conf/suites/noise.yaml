eps: 4/255 # one budget or a list
protocol: pixel # or normalised, the RPC authors' weaker one
source: null # unused, since noise looks at no model
samples: null # a limit on the images, which are the same for every model
seed: 0
