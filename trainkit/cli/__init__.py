"""The command line: the only code that knows torchrun's flags and Hydra."""
