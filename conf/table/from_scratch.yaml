# For sweep=from_scratch. A variant of your own that ran with that sweep gets a row too.
caption: Top-1 in percent of small ViTs on ten classes of Tiny ImageNet. PGD and the cascade are at 2/255, and Patch-Fool has one patch.
label: tab:from-scratch
decimals: 1
spread: std
where: >-
  task=imagenet data.classes=10 data.crop_fraction=1 steps=312 batch_size=64 trainer.max_epochs=4 augment=light
  model.image_size=48 model.patch_size=8 model.width=48 model.depth=2 model.mlp_ratio=2 model.drop_path=0 model.init=torch
  optim.lr=4e-3 optim.reference_batch=64 optim.warmup_epochs=1
exact: true
baseline: Softmax
other_rows: true
skip_missing: true
rows:
  - {name: Softmax, where: attention=softmax}
  - {name: Symmetric, where: attention=symmetric}
  - {name: RPC, where: attention=rpc}
  - {name: "RPC, λ = ∞", where: attention=rpc attention.lam=inf}
  - {name: Elliptical, where: attention=elliptical}
  - {name: Fourier, where: attention=fourier}
  - {name: Scaled, where: attention=scaled}
  - {name: ProAttention, where: attention=pro}
  - {name: RKDE, where: attention=rkde}
  - {name: NeuTRENO, where: attention=neutreno}
  - {name: PID, where: attention=pid}
  - {name: Twicing, where: attention=twicing}
  - {name: QUEST, where: attention=quest}
columns:
  - {group: Clean training, name: Clean, suite: clean}
  - {group: Clean training, name: Corruptions, suite: corruptions}
  - {group: Clean training, name: Patches, suite: patch_corruption}
  - {group: Clean training, name: PGD, suite: pgd}
  - {group: Clean training, name: Cascade, suite: cascade}
  - {group: Clean training, name: Patch-Fool, suite: patch_fool}
  - {group: Dirty training, name: Clean, suite: clean, where: data.contamination=0.5}
  - {group: Dirty training, name: Corruptions, suite: corruptions, where: data.contamination=0.5}
  - {group: Dirty training, name: Patches, suite: patch_corruption, where: data.contamination=0.5}
  - {group: Dirty training, name: PGD, suite: pgd, where: data.contamination=0.5}
  - {group: Dirty training, name: Cascade, suite: cascade, where: data.contamination=0.5}
  - {group: Dirty training, name: Patch-Fool, suite: patch_fool, where: data.contamination=0.5}
