"""Training: the `Recipe` that users write, and the trainer that runs it. Start with trainer.py, then step.py."""
