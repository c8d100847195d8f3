eps: 4/255 # one budget or a list
protocol: pixel # or normalised, the RPC authors' weaker one
source: null # a second checkpoint to craft the images on; or unchanged, for this one before attention=<variant>
samples: null # a limit on the images, which are the same for every model
seed: 0
