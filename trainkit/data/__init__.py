"""How each rank builds its own batches: the sampler, the loader and its workers, and the collate functions."""
