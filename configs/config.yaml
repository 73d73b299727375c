defaults:
  - optimizer: adamw
  - scheduler: cosine
  - _self_

mode: train               # train, eval, export, extract or verify
out: null                 # the run's folder; a new one under runs/ by default. Training resumes what it holds
weights: null             # a model.pt or a run's folder, to start from, evaluate, export or extract with
split: val                # what mode=eval evaluates: val, test or train

train:
  batch_size: 32          # samples per optimiser step, over all ranks
  accumulate: 1           # cut every global batch into this many minibatches; auto: more, when memory runs out
  max_cost: null          # also end a global batch at this sum of Recipe.cost
  drop_last: false        # leave out each epoch's short batch
  epochs: 1
  steps: null             # the run's length in steps; it overrides epochs
  stop_at: null           # save and stop after this step, the schedule unchanged
  patience: null          # finish after this many evaluations without a better monitored score
  precision: fp32         # fp32, fp64, bf16 or fp16
  strategy: ddp           # ddp or fsdp
  device: auto            # auto, cpu or cuda
  seed: 0
  workers: 0              # loader processes per rank
  clip_norm: null         # the largest norm of the gradient
  ema: null               # the decay of an average of the weights, which is evaluated and saved as ema.pt
  compile: false          # torch.compile the model
  sync_bn: true           # BatchNorm over all ranks; skippable: a rank may skip a layer
  skip: 0                 # how many bad samples and non-finite steps may be left out
  strict: true            # stop where the ranks' weights or data differ; false: warn once and go on
  eval_every: null        # steps; null: after each epoch; 0: only at the end
  monitor: null           # the score that picks best.pt, with + or - for higher or lower is better; null: the first
  checkpoint_every: null  # steps; null: after epochs (where that is cheap) and every ten minutes; 0: only at the end
  profile: 0              # write trace.json for this many steps
  timeout: null           # seconds that ranks wait for one another; null: 600

features:                 # what mode=extract writes
  layers: []              # names or globs
  split: val              # train, val or test
  pool: mean              # over the spatial dimensions: mean, max or none
  channel_dim: 1          # the dimension that pooling keeps; -1 for transformers
