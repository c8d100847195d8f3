eps: null # one budget or a list; null: 4/255 in Linf, and 0.5 in L2
norm: Linf # or L2
targets: 9 # the likeliest wrong classes, which are attacked in turn
steps: 20 # for each target, at most; an image that is far from falling gets fewer
patience: 8 # it leaves a target whose margin is this many times what the gradient promises; more is stronger and slower
draws: 8 # of a model that draws random numbers; its logits and gradients are averaged over them
queries: 5000 # of the gradient-free search, for each survivor, if the check finds hidden gradients
samples: null # a limit on the images, which are the same for every model
seed: 0
