# For sweep=cifar.
caption: Top-1 and calibration error in percent of a small ViT on CIFAR.
label: tab:cifar
where: steps=9700
exact: true
baseline: Softmax
other_rows: true
skip_missing: true
rows:
  - {name: Softmax, where: attention=softmax}
  - {name: Symmetric, where: attention=symmetric}
  - {name: RPC, where: attention=rpc}
  - {name: "RPC, λ = ∞", where: attention=rpc attention.lam=inf}
  - {name: Temperature control, where: "attention=symmetric attention.layers=[0] attention.temperature=0.25"}
  - {name: Identity control, where: attention=identity}
  - {name: Elliptical, where: attention=elliptical}
  - {name: Fourier, where: attention=fourier}
  - {name: Scaled, where: attention=scaled}
  - {name: ProAttention, where: attention=pro}
  - {name: RKDE, where: attention=rkde}
  - {name: NeuTRENO, where: attention=neutreno}
  - {name: PID, where: attention=pid}
  - {name: Twicing, where: attention=twicing}
  - {name: QUEST, where: attention=quest}
  - {name: Differential, where: attention=diff}
  - {name: Gated, where: attention=gate}
  - {name: Sink, where: attention=sink}
  - {name: QK-norm, where: attention=qk_norm}
  - {name: Primal, where: attention=primal}
columns:
  - {name: Clean, suite: clean}
  - {name: ECE, suite: clean, metric: ece}
  - {name: CIFAR-C, suite: cifar_c}
  - {name: Patches, suite: patch_corruption}
  - {name: Cascade 1/255, suite: cascade, where: eps=1/255}
  - {name: PGD 1/255, suite: pgd, where: eps=1/255 early_stop=false}
  - {name: Square 1/255, suite: square, where: eps=1/255}
  - {name: Patch-Fool, suite: patch_fool}
