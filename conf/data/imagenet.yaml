source: files # files, cifar10, cifar100, or digits for scikit-learn's
root: null # a folder, or hf:<name>; null: $DATA_ROOT/<task>
train_split: train # its name in the data
val_split: null # null: val, validation or valid
classes: null # a number of classes, a list, or a file with one on each line
fraction: 1.0 # of each class's training images
holdout: 0.0 # this share of train is validated on, in place of the validation split
contamination: null # this share of the training images is corrupted
contamination_type: null # with patches of noise (null), or with one of the common corruptions, such as fog
contamination_severity: null # from 1 to 5; null: 3
label_noise: null # this share of the training images gets a wrong label
seed: null # of which samples are corrupted or mislabelled, and how; null: 0
exif_rotation: null # whether to turn images as their EXIF tag says; null: yes, unless the files are named as ImageNet's
replace_broken: false # true trains on another image of its class in place of a broken one, and lists those
crop_fraction: 0.875 # for scoring: resize to image_size / crop_fraction, and crop the centre
pipeline: null # fast, timm, hybrid, gpu or resident; null: fast, and for a run that resumes, the one that it began with
workers: auto # loader processes for each device
