_target_: trainkit.train.schedules.cosine
warmup: 0.05  # a share of the run if below 1, else steps
final: 0.0    # the last rate, as a share of optimizer.lr
