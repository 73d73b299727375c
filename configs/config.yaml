defaults:
  - optimizer: adamw
  - scheduler: cosine
  - _self_

mode: train               # train, eval, export, extract or verify
out: null                 # the run's folder; null: a new one under runs/. Training resumes a checkpoint in it
weights: null             # a model.pt or a run's folder, to start from, evaluate, export or extract with
split: val                # what mode=eval and mode=extract read: val, test or train

train:
  batch_size: 32          # samples per optimiser step, over all ranks
  accumulate: 1           # microbatches per global batch, to save memory; auto: doubles when memory runs out
  virtual_ranks: null     # the run is the one that this many ranks give, draws included, on any number of real ones
  exact: false            # with virtual_ranks: the same bits, and not only the same to rounding
  max_cost: null          # also end a global batch at this sum of Recipe.cost
  drop_last: false        # leave out each epoch's short last batch
  epochs: 1
  steps: null             # the run's length in steps; it overrides epochs
  stop_at: null           # save and stop after this step, without changing the schedule
  patience: null          # finish after this many evaluations without a better monitored score
  precision: fp32         # fp32, fp64, bf16, fp16, or bf16-true, which keeps no float32 master weights
  strategy: ddp           # ddp, fsdp, or hsdp, which shards within groups of ranks and replicates across them
  shard_ranks: null       # the size of hsdp's groups; null: one machine's ranks
  device: auto            # auto, cpu or cuda
  seed: 0
  workers: 0              # loader processes per rank
  clip_norm: null         # the largest norm of the gradient
  ema: null               # the decay of an EMA of the weights, which is evaluated and saved as ema.pt
  compile: false          # torch.compile the model
  sync_bn: true           # BatchNorm over all ranks; skippable: a rank may skip a layer
  skip: 0                 # how many bad samples and non-finite steps may be left out
  verify: true            # first check that the loss doesn't depend on how the batch is cut
  strict: true            # stop if it does, if the ranks' weights or data differ, or a resume's data; false: warn
  eval_every: null        # steps between evaluations; null: after each epoch; 0: only at the end
  monitor: null           # the score that picks best.pt; +name: higher is better; -name: lower; null: the first score
  checkpoint_every: null  # steps between saves; null: every ten minutes, and after epochs if cheap; 0: only at the end
  keep_checkpoints: 2     # how many of the newest are kept; 0: all
  sharded_checkpoints: null  # each rank saves its own part; null: if the model is built on the meta device
  requeue: false          # under SLURM, put the job back in the queue after a signal's save
  profile: 0              # profile this many steps into trace.json
  timeout: null           # seconds that ranks wait for one another; null: 600

features:                 # what mode=extract writes
  layers: []              # the layers' names or globs
  split: null             # train, val, test, or a list of these; null: as `split` says
  pool: mean              # over the spatial dimensions: mean, max or none
  channel_dim: 1          # the dimension that pooling keeps; -1 for transformers
