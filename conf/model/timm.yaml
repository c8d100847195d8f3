# Any timm classifier. It trains as it is, unless attention=<variant> is given, which needs a plain ViT.
defaults:
  - _self_
  - override /attention@_global_.attention: softmax

backbone: timm # the class that model=<name> has chosen
name: ??? # any of timm.list_models(), such as resnet50 or deit3_small_patch16_224
pretrained: false # true is short for init_from=timm/<name>
image_size: null
drop_path: null
kwargs: {} # other arguments of timm.create_model, as model.kwargs.<name>
