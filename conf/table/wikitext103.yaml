# For sweep=wikitext103 and sweep=wikitext103_family, beside the papers' own figures, of which none has been reproduced.
# Their word swaps are left out: the rate and its effect differ from paper to paper.
caption: Perplexity of the small language model on WikiText-103.
label: tab:wikitext103
where: task=wikitext103
exact: true
other_rows: true
skip_missing: true
rows:
  - {name: Softmax, where: attention=softmax}
  - {name: Symmetric, where: attention=symmetric}
  - {name: RPC, where: attention=rpc}
  - {name: Elliptical, where: attention=elliptical}
  - {name: Fourier, where: attention=fourier}
  - {name: Scaled, where: attention=scaled}
  - name: Symmetric
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Validation: 38.37, Test: 36.36}
  - name: RPC
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Validation: 37.38, Test: 35.26}
  - name: Softmax
    quoted: FourierFormer (NeurIPS 2022)
    values: {Validation: 33.15, Test: 34.29}
  - name: Fourier
    quoted: FourierFormer (NeurIPS 2022)
    values: {Validation: 31.86, Test: 32.85}
  - name: RKDE, Huber
    quoted: Han et al., arXiv:2210.05794, Tables 1 and 2
    values: {Test: 34.29}
  - name: RKDE, Hampel
    quoted: Han et al., arXiv:2210.05794, Tables 1 and 2
    values: {Test: 34.35}
  - name: Elliptical
    quoted: Elliptical Attention, arXiv:2406.13770v1
    values: {Test: 32.00}
columns:
  - {name: Validation, suite: clean, metric: validation_perplexity, where: vocabulary_size=267735}
  - {name: Test, suite: clean, metric: perplexity, where: vocabulary_size=267735}
  - {name: Word swap, suite: word_swap, metric: perplexity, where: vocabulary_size=267735}
