radius: 0.5 # L2; one or a list
steps: 200
searches: 5 # for the constant that weighs fooling against distance
lr: 0.01
first_constant: 0.1
confidence: 0.0
protocol: pixel
source: null # a second checkpoint to craft the images on
samples: 1000 # a limit on the images, which are the same for every model
seed: 0
