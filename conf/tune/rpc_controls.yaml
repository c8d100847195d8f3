# Does RPC help, and is it more than a temperature? See docs/results/rpc-controls.md. DATA_ROOT holds cifar10/.
trials: 5
shared:
  - experiment=cifar10_mini model.patch_size=8 runs_root=runs/rpc_controls
  - trainer.max_epochs=1 trainer.check_val_every_n_epoch=2
search:
  optim.lr: tag(log, interval(1e-3, 3e-2))
variants:
  softmax: {}
  symmetric: {}
  rpc: {attention.lam: "choice(1, 2, 4, 8)"}
  rpc_inf: {attention: rpc, attention.lam: inf}
  # The controls are in RPC's layer, and have its tied keys. The temperature is 1 / (iterations - 2)².
  temperature: {attention: symmetric, attention.layers: "[0]", attention.temperature: 0.25}
  identity: {}
final:
  - seed=1,2,3,4 trainer.max_epochs=2
  - suite=[corruptions,patch_corruption,cascade]
  - suites.corruptions.corruptions=standard suites.corruptions.severities=1 suites.corruptions.samples=1000
  - suites.corruptions.generator=torch
  - suites.patch_corruption.shares=0.2 suites.patch_corruption.fills=noise
  - suites.cascade.eps=1/255 suites.cascade.samples=2000
