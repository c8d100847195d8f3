eps: 4/255 # one budget or a list
protocol: pixel # only pixel
source: null # a second checkpoint to craft the images on; or unchanged, for this one before attention=<variant>
samples: 1000 # a limit on the images, which are the same for every model
seed: 0
