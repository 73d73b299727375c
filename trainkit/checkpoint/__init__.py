"""What a run keeps so that it can go on: checkpoints, weights files, its folder, and a step's state for a rollback."""
