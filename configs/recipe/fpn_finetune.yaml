# @package _global_
# The fpn recipe, set for a few hundred images and a pretrained backbone. fpn.yaml says what the keys mean.
defaults:
  - fpn
  - _self_

recipe:
  image_size: 320
  backbone_weights: timm/resnet18.a1_in1k
  backbone_lr: 1.0e-3
  frozen: 2
  min_stride: 4
  max_stride: 16
  augment: strong

train:
  batch_size: 4
  epochs: 8
  ema: 0.98
