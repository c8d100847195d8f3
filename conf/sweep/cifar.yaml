# The whole family on CIFAR-10: 220 runs. Add task=cifar100 for that set.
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
  - attention=diff,gate,sink,qk_norm,primal seed=range(10)
  # RPC's controls, in its layers and with its tied keys. The temperature is 1 / (iterations - 2)².
  - attention=symmetric attention.layers=[0] attention.temperature=0.25 seed=range(10)
  - attention=identity seed=range(10)
