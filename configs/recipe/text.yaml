# @package _global_
recipe:
  _target_: trainkit_recipes.text.Text
  data: null          # a CSV, TSV or JSON Lines file, or a folder of them; null: generated texts
  encoding: null      # the files' encoding, such as cp1251; null: detect it
  text_column: null   # a column's name, or its number from 0; null: detect it
  label_column: null
  header: null        # whether the first row names the columns; null: detect it
  buckets: 32768      # how many embeddings the n-grams are hashed into
  width: 64
  encoder: null       # a Hugging Face name or folder, to fine-tune in place of the n-grams
  encoder_lr: 1.0e-4  # the encoder's learning rate; optimizer.lr is the classifier's
  max_tokens: 128

optimizer:
  lr: 1.0e-2

train:
  batch_size: 64
  epochs: 5
