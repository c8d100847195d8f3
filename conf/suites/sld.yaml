radius: 10.0 # L1; one or a list
steps: 20 # of gradient ascent
step_size: 0.1 # a share of the radius
quantile: 0.99 # only larger entries of the gradient move
protocol: pixel # or normalised, the RPC authors' weaker one
source: null # a second checkpoint to craft the images on; or unchanged, for this one before attention=<variant>
samples: null # a limit on the images, which are the same for every model
seed: 0
