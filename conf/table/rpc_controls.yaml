# For `robust-attention tune rpc_controls`. A variant that you add to a copy of that file gets a row too.
caption: >-
  Top-1 in percent of six-layer ViTs on CIFAR-10. The corruptions are the 15 standard ones at severity 1, noise replaces
  3 of the 16 patches, and the cascade attacks at 1/255.
label: tab:rpc-controls
decimals: 1
spread: ci95
emphasis: rank
where: task=cifar10 tuned=true model.patch_size=8 model.width=64 model.depth=6 steps=780
baseline: Symmetric
differences: cell
other_rows: true
rows:
  - {name: Softmax, where: attention=softmax}
  - {name: Symmetric, where: attention=symmetric}
  - {name: RPC, where: attention=rpc, rule: true}
  - {name: "RPC, λ = ∞", where: attention=rpc_inf}
  - {name: Temperature, where: attention=temperature, rule: true}
  - {name: Identity, where: attention=identity}
columns:
  - {name: Params, cost: parameters, decimals: 0}
  - {name: MACs, cost: macs}
  - {name: Clean, suite: clean}
  - {name: Corruptions, suite: corruptions}
  - {name: Patches, suite: patch_corruption}
  - {name: Cascade, suite: cascade}
