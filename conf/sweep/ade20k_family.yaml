# Segmenter with the whole family: 42 runs of 64 epochs. Each starts from its variant's run of sweep=imagenet_family.
shared:
  - task=ade20k
  - runs_root=runs/full
  - init_from=${runs_root}/imagenet
  - seed=0,1,2
  - suite=corruptions
  - suites.corruptions.generator=torch
jobs:
  - attention=softmax,symmetric,rpc,elliptical,fourier,scaled,pro,rkde,neutreno,twicing,quest
  - attention=rpc attention.queries=true
  - attention=elliptical attention.metric=random
  - attention=pid attention.p=0.5 attention.i=0.3 attention.beta=1
