# @package _global_
recipe:
  _target_: trainkit_recipes.lm.LanguageModel
  model: null          # a Hugging Face causal model's name or folder; null: a tiny one, from scratch
  data: null           # texts or chats: a JSON, CSV or Parquet file, a folder, or a name on the hub; null: generated
  lora: null           # LoRA's rank; null: all weights are trained
  lora_layers: null    # the names of the layers that get adapters, such as [q_proj,v_proj]; null: all linear ones
  merge: false         # whether the export has the adapters merged in
  max_tokens: null     # longer texts are cut into pieces, and longer chats are cut off; null: 1024, and no chat is cut
  checkpointing: auto  # recompute activations in the backward pass: true, false, or auto where the memory needs it
  balancing: null      # the weight of a mixture's balancing loss; null: that of the model's config
  chat_template_kwargs: null  # options for the model's template, such as {enable_thinking:true}
  prompt_column: null  # a column's name, or its number from 0 where there is no header; null: detect it
  answer_column: null
  encoding: null       # the files' encoding, such as cp1251; null: detect it

optimizer:
  lr: 1.0e-4

train:
  batch_size: 16
  clip_norm: 1.0
