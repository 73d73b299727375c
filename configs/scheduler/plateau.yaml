_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.1   # the factor by which the learning rate falls
patience: 10  # evaluations without a better monitored score, before the rate falls
