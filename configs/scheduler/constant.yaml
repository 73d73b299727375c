_target_: trainkit.train.schedules.constant
warmup: 0.0  # a fraction of the run if below 1, else a number of steps
