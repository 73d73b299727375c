"""The public operations over all ranks: gather, the reductions, and sending Python objects."""
