"""How gradients become an update: optimisers, learning-rate schedulers, and the moving average of the weights."""
