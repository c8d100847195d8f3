eps: 4/255 # one budget or a list
queries: 5000 # of the model, for each image
first_share: 0.8 # of the image, covered by the first squares
protocol: pixel # or normalised, the RPC authors' weaker one
source: null # a second checkpoint to craft the images on; or unchanged, for this one before attention=<variant>
samples: 1000 # a limit on the images, which are the same for every model
seed: 0
