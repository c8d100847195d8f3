# For sweep=without_training.
caption: Top-1 in percent of pretrained models whose attention is changed at test time.
label: tab:without-training
decimals: 1
baseline: Unchanged
skip_missing: true
rows:
  - {name: Unchanged, where: attention=softmax}
  - {name: ProAttention, where: attention=pro}
  - {name: "ProAttention, detached", where: attention=pro attention.detach=true}
  - {name: "RPC, 2 iterations", where: attention=rpc attention.queries=true attention.iterations=2}
  - {name: "RPC, 4 iterations", where: attention=rpc attention.queries=true}
columns:
  - {group: ViT-B, name: Clean, suite: clean, where: checkpoint=hf/google/vit-base-patch16-224}
  - {group: ViT-B at 1/255, name: PGD, suite: pgd, where: checkpoint=hf/google/vit-base-patch16-224 eps=1/255}
  - {group: ViT-B at 1/255, name: Transfer, suite: pgd, where: checkpoint=hf/google/vit-base-patch16-224 eps=1/255 source=unchanged}
  - {group: ViT-B at 8/255, name: PGD, suite: pgd, where: checkpoint=hf/google/vit-base-patch16-224 eps=8/255}
  - {group: ViT-B at 8/255, name: Transfer, suite: pgd, where: checkpoint=hf/google/vit-base-patch16-224 eps=8/255 source=unchanged}
  - {group: ViT-B at 8/255, name: Square, suite: square, where: checkpoint=hf/google/vit-base-patch16-224 eps=8/255}
  - {group: DistilBERT, name: Clean, suite: clean, where: checkpoint=hf/distilbert/distilbert-base-uncased-finetuned-sst-2-english}
  - {group: DistilBERT, name: DeepWordBug, suite: deepwordbug, where: checkpoint=hf/distilbert/distilbert-base-uncased-finetuned-sst-2-english}
