# @package _global_
recipe:
  _target_: trainkit_recipes.fpn.FPN
  data: null              # a folder in COCO or Pascal VOC format; null: generated scenes
  train_file: null        # the annotation files, where the folder has several
  val_file: null
  skip_missing: false     # go on without images that the annotations list and the folder lacks
  image_size: 512         # larger images are shrunk to this longer side
  pad: batch              # batch: to the global batch's largest image; rank: to this rank's
  head: fcos              # fcos or faster_rcnn
  backbone: resnet18      # resnet18, 34, 50, 101 or 152
  backbone_weights: null  # a file, or a Hugging Face name such as timm/resnet18.a1_in1k
  channels: 64            # of the pyramid and the head

optimizer:
  lr: 2.0e-3

train:
  batch_size: 8
  epochs: 5
  clip_norm: 10.0
