caption: 50% of λ & more
label: tab:main
spread: std
decimals: 1
baseline: Softmax
rows:
  - {name: Softmax, where: attention=softmax}
  - {name: "RPC, λ = 4", where: attention=rpc, cite: teo24}
  - {name: "RPC, λ = ∞", where: attention=rpc attention.lam=inf}
  - {name: RPC-SymViT, quoted: "Teo and Nguyen, Table 1", values: {Top-1: 71.49}, cite: teo24}
columns:
  - {name: Top-1, suite: clean, where: task=digits}
  - {name: Corrupted, suite: corruptions, group: Robustness}
  - {name: FGSM, suite: fgsm, where: eps=4/255, group: Robustness}
  - {name: Perplexity, suite: clean, metric: perplexity}
