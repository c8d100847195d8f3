# For sweep=imagenet and sweep=imagenet_family, beside the papers' own figures, of which none has been reproduced.
# Their attacks are left out: the budgets and spaces differ from ours, and from paper to paper.
caption: DeiT-tiny on ImageNet-1K, in percent. IN-O is AUPR, and the others but mCE are top-1.
label: tab:imagenet
where: task=imagenet model.init=torch data.classes=1000 steps=375300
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
  - name: SymViT
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Clean: 70.44, IN-R: 28.98, IN-A: 6.51, IN-C: 41.45, mCE: 74.75, IN-O: 17.43}
  - name: RPC, 4 iterations
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Clean: 70.94, IN-R: 29.99, IN-A: 6.96, IN-C: 42.35, mCE: 73.58, IN-O: 19.32}
  - name: RPC, 5 iterations
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Clean: 71.31, IN-R: 30.28, IN-A: 7.27, IN-C: 42.43, mCE: 73.43, IN-O: 20.35}
  - name: RPC, 6 iterations
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Clean: 71.49, IN-R: 30.03, IN-A: 7.33, IN-C: 42.76, mCE: 73.03, IN-O: 20.29}
  - name: RPC, all layers
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Clean: 70.59, IN-R: 29.23, IN-A: 7.55, IN-C: 41.64, mCE: 74.52, IN-O: 19.18}
  - name: Softmax
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Clean: 72.18}
  - name: Scaled
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {Clean: 73.02}
  - name: Softmax
    quoted: PIDformer, Table 1
    values: {Clean: 72.17, IN-R: 32.83, IN-A: 6.90, mCE: 71.20, IN-O: 17.47}
  - name: Softmax
    quoted: Han et al., arXiv:2210.05794, Tables 1 and 2
    values: {Clean: 72.23, mCE: 71.14}
  - name: Fourier
    quoted: Han et al., arXiv:2210.05794, Tables 1 and 2
    values: {Clean: 73.25, mCE: 71.07}
  - name: RKDE, Huber
    quoted: Han et al., arXiv:2210.05794, Tables 1 and 2
    values: {Clean: 72.83, mCE: 68.69}
  - name: RKDE, Hampel
    quoted: Han et al., arXiv:2210.05794, Tables 1 and 2
    values: {Clean: 72.94, mCE: 68.67}
  - name: Elliptical
    quoted: Elliptical Attention, arXiv:2406.13770v1
    values: {Clean: 72.36, mCE: 73.59}
columns:
  - {name: Clean, suite: clean}
  - {name: IN-R, suite: imagenet_r}
  - {name: IN-A, suite: imagenet_a}
  - {name: IN-C, suite: imagenet_c, metric: top1}
  - {name: mCE, suite: imagenet_c, metric: mce}
  - {name: IN-O, suite: imagenet_o, metric: aupr}
  - {name: Cascade 1/255, suite: cascade, where: eps=1/255}
  - {name: PGD 1/255, suite: pgd, where: eps=1/255 early_stop=false}
  - {name: Square 1/255, suite: square, where: eps=1/255}
