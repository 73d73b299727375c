# @package _global_
recipe:
  _target_: trainkit_recipes.graph.Graph
  data: null  # a folder in the TU format; null: generated graphs
  encoding: null  # its files' encoding; null: detect it
  width: 32
  depth: 3    # rounds of message passing

optimizer:
  lr: 3.0e-3

train:
  batch_size: 64
  epochs: 20
