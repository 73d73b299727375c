_target_: trainkit.train.schedules.cosine
warmup: 0.05  # a fraction of the run if below 1, else a number of steps
final: 0.0    # the last learning rate, as a fraction of optimizer.lr
