samples: null # a limit on the images, which are the same for every model
seed: 0 # chooses the limited samples, and seeds any noise
