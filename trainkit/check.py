"""`torchrun -m trainkit.check [--steps N] SCRIPT ARGS ...`"""

from trainkit.cli.check import run_as_rank

if __name__ == "__main__":
    run_as_rank()
