# @package _global_
recipe:
  _target_: trainkit_recipes.fpn.FPN
  data: null              # a folder in COCO, Pascal VOC or YOLO format; null: generated scenes
  train_file: null        # the COCO annotation files, if the folder has several
  val_file: null
  encoding: null          # the annotation files' encoding; null: detect it
  skip_missing: false     # go on without images that the annotations list and the folder lacks
  image_size: 512         # larger images are shrunk to this longer side
  pad: batch              # pad to the largest image of the global batch (batch) or of this rank (rank)
  head: fcos              # fcos or faster_rcnn
  backbone: resnet18      # resnet18, 34, 50, 101 or 152
  backbone_weights: null  # a file, or a Hugging Face name such as timm/resnet18.a1_in1k
  backbone_lr: null       # the backbone's own learning rate; null: optimizer.lr
  frozen: 0               # how many backbone stages aren't trained: 1 is the stem, 5 is all
  channels: 64            # channels of the feature pyramid and the head
  min_stride: 8           # the stride of the pyramid's finest level: 4, 8 or 16
  max_stride: 32          # the stride of its coarsest level, where the backbone ends: 8, 16 or 32
  augment: light          # light: flips, shrinking and brightness; strong: also zooms, crops and colours
  pictures: 8             # how many evaluated images are drawn, or all
  min_score: null         # a box that scores less isn't written or drawn; null: all are written, and drawn from 0.4

optimizer:
  lr: 2.0e-3

train:
  batch_size: 8
  epochs: 5
  clip_norm: 10.0
