# Segmenter with the whole family: 63 runs of 64 epochs. Each starts from its variant's run of sweep=imagenet_family.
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
  - attention=diff,gate,sink,qk_norm,primal
  # RPC's controls, in its layers and with its tied keys. The temperature is 1 / (iterations - 2)².
  - attention=symmetric attention.layers=[0] attention.decoder_layers=[0] attention.temperature=0.25
  - attention=identity
