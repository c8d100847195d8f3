radius: 0.5 # L2; one or a list
steps: 200 # of Adam, for each constant
searches: 5 # for the constant that weighs fooling against distance
lr: 0.01 # Adam's rate
first_constant: 0.1 # where the search for the weight of the loss starts
confidence: 0.0 # the margin by which a wrong class must win
protocol: pixel # only pixel
source: null # a second checkpoint to craft the images on; or unchanged, for this one before attention=<variant>
samples: 1000 # a limit on the images, which are the same for every model
seed: 0
