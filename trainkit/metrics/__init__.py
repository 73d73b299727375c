"""What a run measures and records: pooled values, the best score, where the time goes, and the files for all that."""
