_target_: trainkit.train.schedules.constant
warmup: 0.0  # a share of the run if below 1, else steps
