# The small language model with the whole family, each at its published settings for text: 63 runs of 500,000 steps.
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
  - attention=diff,gate,sink,qk_norm,primal
  # RPC's controls, in its layers and with its tied keys. The temperature is 1 / (iterations - 2)².
  - attention=symmetric attention.layers=[0,1,2,3] attention.temperature=0.25
  - attention=identity attention.layers=[0,1,2,3]
