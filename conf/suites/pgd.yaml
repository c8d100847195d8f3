eps: 4/255 # one budget or a list
steps: 20 # of projected gradient ascent
step_size: 0.15 # a share of eps
random_start: true # start at a random point within the budget
early_stop: true # an image must be right when clean and at every step; false scores the last step, as the papers do
protocol: pixel # or normalised, the RPC authors' weaker one
source: null # a second checkpoint to craft the images on; or unchanged, for this one before attention=<variant>
samples: null # a limit on the images, which are the same for every model
seed: 0
