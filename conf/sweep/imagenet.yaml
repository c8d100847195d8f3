# DeiT-tiny with each variant, all under one recipe and one initialisation: 18 runs of 300 epochs.
shared:
  - task=imagenet
  - runs_root=runs/full
  - model.init=torch
  - seed=0,1,2
  - suite=[imagenet_c,imagenet_a,imagenet_r,imagenet_o,patch_corruption,pgd,cascade]
  - suites.cascade.eps=1/255
  - suites.pgd.eps=1/255 suites.pgd.early_stop=false
jobs:
  - attention=softmax,symmetric,rpc,elliptical,fourier,scaled
