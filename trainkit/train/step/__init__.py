"""One training step over all ranks. Begin with step.py."""
