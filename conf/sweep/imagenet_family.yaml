# DeiT-tiny with the whole family, under one recipe and one initialisation: 63 runs of 300 epochs.
shared:
  - task=imagenet
  - runs_root=runs/full
  - model.init=torch
  - seed=0,1,2
  - suite=[imagenet_c,imagenet_a,imagenet_r,imagenet_o,patch_corruption,pgd,cascade]
  - suites.cascade.eps=1/255
  - suites.pgd.eps=1/255 suites.pgd.early_stop=false
jobs:
  - attention=softmax,symmetric,rpc,elliptical,fourier,scaled,pro,rkde,neutreno,pid,twicing,quest
  - attention=rpc attention.queries=true
  - attention=elliptical attention.metric=random
  - attention=diff,gate,sink,qk_norm,primal
  # RPC's controls, in its layers and with its tied keys. The temperature is 1 / (iterations - 2)².
  - attention=symmetric attention.layers=[0] attention.temperature=0.25
  - attention=identity
