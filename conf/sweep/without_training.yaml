# Does a variant make a pretrained model robust, with no training? A sweep for eval; see docs/results/without-training.md.
# DATA_ROOT holds imagenet_samples/<wnid>/ and sst2/dev.tsv. The attack is ProAttention's: 7 steps of a quarter of eps.
shared:
  - checkpoint=hf/google/vit-base-patch16-224 data.root=${oc.env:DATA_ROOT}/imagenet_samples
  - runs_root=runs/without_training batch_size=8 data.workers=0
jobs:
  # ViT-B, clean and attacked directly. `softmax` is the unchanged model.
  - attention=softmax,pro suite=[clean,pgd,square] suites.clean.samples=200
    suites.pgd.eps=[1/255,8/255] suites.pgd.steps=7 suites.pgd.step_size=0.25 suites.pgd.samples=32 suites.pgd.early_stop=false
    suites.square.eps=8/255 suites.square.queries=50 suites.square.samples=32
  - attention=rpc attention.queries=true attention.iterations=2 suite=[clean,pgd,square] suites.clean.samples=200
    suites.pgd.eps=[1/255,8/255] suites.pgd.steps=7 suites.pgd.step_size=0.25 suites.pgd.samples=32 suites.pgd.early_stop=false
    suites.square.eps=8/255 suites.square.queries=50 suites.square.samples=32
  - attention=rpc attention.queries=true suites.clean.samples=200
  # Detaching changes only the gradients, so only PGD is run again.
  - attention=pro attention.detach=true suite=pgd
    suites.pgd.eps=[1/255,8/255] suites.pgd.steps=7 suites.pgd.step_size=0.25 suites.pgd.samples=32 suites.pgd.early_stop=false
  # ViT-B, attacked through the unchanged model.
  - attention=pro suite=pgd suites.pgd.source=unchanged
    suites.pgd.eps=[1/255,8/255] suites.pgd.steps=7 suites.pgd.step_size=0.25 suites.pgd.samples=32 suites.pgd.early_stop=false
  - attention=rpc attention.queries=true attention.iterations=2 suite=pgd suites.pgd.source=unchanged
    suites.pgd.eps=[1/255,8/255] suites.pgd.steps=7 suites.pgd.step_size=0.25 suites.pgd.samples=32 suites.pgd.early_stop=false
  # DistilBERT.
  - checkpoint=hf/distilbert/distilbert-base-uncased-finetuned-sst-2-english data.root=${oc.env:DATA_ROOT}/sst2
    attention=softmax,pro suite=[clean,deepwordbug] suites.deepwordbug.samples=150
  - checkpoint=hf/distilbert/distilbert-base-uncased-finetuned-sst-2-english data.root=${oc.env:DATA_ROOT}/sst2
    attention=rpc attention.queries=true attention.iterations=2 suite=[clean,deepwordbug] suites.deepwordbug.samples=150
  - checkpoint=hf/distilbert/distilbert-base-uncased-finetuned-sst-2-english data.root=${oc.env:DATA_ROOT}/sst2
    attention=rpc attention.queries=true
