# @package _global_
recipe:
  _target_: trainkit_recipes.lm.LanguageModel
  model: null          # a Hugging Face causal model's name or folder; null: a tiny one, from scratch
  data: null           # a JSON Lines file of texts or chats, a CSV of prompts and answers, or a folder; null: generated
  lora: null           # LoRA's rank, on all linear layers; null: all weights are trained
  max_tokens: 1024     # longer texts are cut into pieces, and longer chats are cut off
  checkpointing: true  # recompute activations in the backward pass, to save memory
  prompt_column: null  # a column's name, or its number from 0 where there is no header; null: detect it
  answer_column: null
  encoding: null       # the files' encoding, such as cp1251; null: detect it

optimizer:
  lr: 1.0e-4

train:
  batch_size: 16
  clip_norm: 1.0
