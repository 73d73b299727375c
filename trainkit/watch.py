"""`torchrun -m trainkit.watch SCRIPT ARGS ...`"""

from trainkit.cli.watch import run_as_rank

if __name__ == "__main__":
    run_as_rank()
