# The whole family on CIFAR-10: 150 runs. Add task=cifar100 for that set.
# `seed` is last on each line, so that a variant's seeds follow one another and share one compilation.
shared:
  - task=cifar10
  - runs_root=runs/cifar
  - suite=[cifar_c,patch_corruption,pgd,cascade,patch_fool]
  - suites.cascade.eps=1/255
  - suites.pgd.eps=1/255 suites.pgd.early_stop=false
  - suites.patch_fool.steps=50
jobs:
  - attention=softmax,symmetric,rpc,elliptical,fourier,scaled,pro,rkde,neutreno,pid,twicing,quest seed=range(10)
  - attention=rpc attention.queries=true seed=range(10)
  - attention=rpc attention.lam=inf seed=range(10)
  - attention=elliptical attention.metric=random seed=range(10)
