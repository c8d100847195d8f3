# The small language model with each variant: 18 runs of 500,000 steps.
shared:
  - task=wikitext103
  - runs_root=runs/full
  - seed=0,1,2
  - suite=word_swap
jobs:
  - attention=softmax,symmetric,rpc,elliptical,scaled
  - attention=fourier attention.r=2
