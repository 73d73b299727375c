"""Each rank builds its own batches: the sampler, the loader, the collates and the shared data set."""
