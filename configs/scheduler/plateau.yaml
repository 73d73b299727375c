_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.1   # by which the rate falls
patience: 10  # evaluations without a better monitored score, before it falls
