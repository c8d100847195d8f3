eps: 4/255 # one budget or a list
steps: 40 # of Adam
probes: 128 # pairs of queries in each step
probe_size: 0.01 # of the random probes that estimate the gradient
lr: 0.01 # Adam's rate
protocol: pixel # or normalised, the RPC authors' weaker one
source: null # a second checkpoint to craft the images on; or unchanged, for this one before attention=<variant>
samples: 1000 # a limit on the images, which are the same for every model
seed: 0
