"""`torchrun -m trainkit.run +recipe=NAME key=value ...`"""

from trainkit.cli.main import main, run_as_rank

__all__ = ["main"]

if __name__ == "__main__":
    run_as_rank()
