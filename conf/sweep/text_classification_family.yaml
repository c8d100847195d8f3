# DistilBERT, fine-tuned with the whole family in every layer: 39 runs of 3 epochs. Give it data.root.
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
