# For sweep=ade20k and sweep=ade20k_family, beside the papers' own figures, of which none has been reproduced.
# Their corrupted scores are left out, since the severities are not stated.
caption: Segmenter on ADE20K, in percent.
label: tab:ade20k
where: task=ade20k optim.power=0.9 optim.momentum=0.9 init_from.step=375300 steps=161664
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
    values: {mIoU: 34.00, Mean accuracy: 44.27}
  - name: RPC, 4 iterations
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {mIoU: 34.69, Mean accuracy: 45.61}
  - name: RPC, 5 iterations
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {mIoU: 34.63, Mean accuracy: 45.51}
  - name: RPC, 6 iterations
    quoted: Teo and Nguyen, arXiv:2406.13762v1
    values: {mIoU: 34.24, Mean accuracy: 45.27}
  - name: Softmax
    quoted: Elliptical Attention, arXiv:2406.13770v1
    values: {mIoU: 35.44, Mean accuracy: 46.30, Pixel accuracy: 77.93}
  - name: Elliptical
    quoted: Elliptical Attention, arXiv:2406.13770v1
    values: {mIoU: 37.09, Mean accuracy: 48.04, Pixel accuracy: 78.46}
columns:
  - {name: mIoU, suite: clean, metric: miou}
  - {name: Mean accuracy, suite: clean, metric: mean_accuracy}
  - {name: Pixel accuracy, suite: clean, metric: pixel_accuracy}
  - {name: Corrupted mIoU, suite: corruptions, metric: miou}
