"""The command line. It is the only code that knows torchrun's flags and Hydra."""
