# @package _global_
recipe:
  _target_: tests.toy.Toy
train:
  batch_size: 4
  epochs: 3
