# DistilBERT, fine-tuned with the whole family: 60 runs of 3 epochs. Give it data.root.
shared:
  - task=text_classification
  - runs_root=runs/full
  - seed=0,1,2
  - suite=deepwordbug
jobs:
  - attention=softmax,symmetric,elliptical,fourier,scaled,pro,quest,twicing
  - attention=rpc attention.layers=all attention.iterations=2 attention.queries=false,true
  - attention=rkde attention.a=0.4
  - attention=neutreno attention.lam=0.4
  - attention=pid attention.p=0.4 attention.i=0.5 attention.d=0.1 attention.beta=0.3
  - attention=diff,qk_norm,primal
  - attention=gate,sink attention.start_as_softmax=true
  # RPC's controls, in its layers and with its tied keys. The temperature is 1 / (iterations - 2)².
  - attention=symmetric attention.temperature=inf
  - attention=identity attention.layers=all
