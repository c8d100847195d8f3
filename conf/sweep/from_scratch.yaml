# The whole family from scratch, on clean and on contaminated data: 130 runs.
# DATA_ROOT holds tiny_imagenet_10/{train,val}/<class>/, with these classes of Tiny ImageNet: n01855672, n01882714,
# n01910747, n02106662, n02165456, n02279972, n02802426, n02814860, n04146614 and n07749582.
# The learning rate was tuned for softmax alone.
shared:
  - experiment=imagenet_mini data.root=${oc.env:DATA_ROOT}/tiny_imagenet_10
  - model.image_size=48 model.width=48 model.depth=2
  - optim.lr=4e-3 trainer.max_epochs=4 trainer.check_val_every_n_epoch=4
  - runs_root=runs/from_scratch
  - seed=0,1,2,3,4 data.contamination=0,0.5
  - suite=[corruptions,patch_corruption,pgd,cascade,patch_fool]
  - suites.corruptions.corruptions=standard suites.corruptions.severities=3 suites.corruptions.samples=200
  - suites.corruptions.generator=torch
  - suites.patch_corruption.shares=0.2 suites.patch_corruption.fills=noise
  - suites.cascade.eps=2/255
  - suites.pgd.eps=2/255 suites.pgd.steps=5 suites.pgd.step_size=0.5 suites.pgd.early_stop=false
  - suites.patch_fool.steps=5 suites.patch_fool.samples=200
jobs:
  - attention=rpc attention.lam=4,inf
  - attention=softmax,symmetric,elliptical,fourier,scaled,pro,rkde,neutreno,pid,twicing,quest
