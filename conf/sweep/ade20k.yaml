# Segmenter with each variant: 18 runs of 64 epochs. Each starts from sweep=imagenet's run of its variant and seed.
shared:
  - task=ade20k
  - runs_root=runs/full
  - init_from=${runs_root}/imagenet
  - seed=0,1,2
  - suite=corruptions
jobs:
  - attention=softmax,symmetric,rpc,elliptical,fourier,scaled
