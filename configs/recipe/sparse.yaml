# @package _global_
recipe:
  _target_: trainkit_recipes.sparse.Sparse
  data: null          # a folder of .npz point clouds; null: generated ones
  encoding: null      # the encoding of classes.txt; null: detect it
  voxel: 0.5          # a voxel's side, in the unit of the coordinates
  width: 16           # channels at the finest level
  ignore_label: null  # a further label of points that aren't labelled, beside -1

optimizer:
  lr: 5.0e-3

train:
  batch_size: 8
  epochs: 20
