# The small language model with the whole family, each at its published settings for text: 42 runs of 500,000 steps.
shared:
  - task=wikitext103
  - runs_root=runs/full
  - seed=0,1,2
  - suite=word_swap
jobs:
  - attention=softmax,symmetric,elliptical,scaled,pro,quest
  - attention=rpc attention.layers=[0,1,2,3] attention.queries=false,true
  - attention=elliptical attention.metric=random
  - attention=fourier attention.r=2
  - attention=rkde attention.a=0.4
  - attention=neutreno attention.lam=0.4
  - attention=pid attention.p=0.4 attention.i=0.5 attention.d=0.1 attention.beta=0.3
  - attention=twicing attention.layers=[14,15]
