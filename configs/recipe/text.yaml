# @package _global_
recipe:
  _target_: trainkit_recipes.text.Text
  data: null          # a CSV, TSV or JSON Lines file, or a folder of them; null: generated texts
  encoding: null      # such as cp1251; null: find out
  text_column: null   # a name, or a number from 0; null: find it
  label_column: null
  header: null        # whether the first row names the columns; null: find out
  buckets: 32768      # of hashed n-grams
  width: 64
  encoder: null       # a Hugging Face name or folder, to fine-tune in place of the n-grams
  encoder_lr: 1.0e-4  # its rate; optimizer.lr is the classifier's
  max_tokens: 128

optimizer:
  lr: 1.0e-2

train:
  batch_size: 64
  epochs: 5
