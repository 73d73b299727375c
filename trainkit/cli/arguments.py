"""Parses the command line with Hydra's own parser, and rewrites overrides so that users can leave some syntax out.

A path needs no quotes for Hydra's grammar, and a new argument of a recipe, optimiser or scheduler needs no `+`.
"""

import argparse
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.types import Quote, QuotedString

from trainkit import compat
from trainkit.cli.config import GROUPS, SECTIONS
from trainkit.errors import InputError, suggest

# Their values are text, whatever Hydra's grammar would make of commas, brackets or accents.
PATHS = (
    "out",
    "weights",
    "recipe.data",
    "recipe.train_file",
    "recipe.val_file",
    "recipe.backbone_weights",
    "recipe.encoder",
)
USAGE = """usage: trainkit [torchrun's flags] +recipe=NAME [key=value ...]
       torchrun [torchrun's flags] -m trainkit.run +recipe=NAME [key=value ...]
       trainkit watch [torchrun's flags] SCRIPT [ARGS ...]
       trainkit check [--steps N] [torchrun's flags] SCRIPT [ARGS ...]
       trainkit compare DIR...

The flags are Hydra's, and --hydra-help lists them all:
  --cfg job [--resolve]     show the config and stop
  --config-dir DIR          a folder of your own with recipe/, optimizer/ or scheduler/
  --config-path DIR, --config-name NAME    a primary config of your own, which lists `config` in its defaults
  --multirun, -m            run a job for each of key=a,b,c, or with hydra/sweeper=optuna
"""


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        hydras = compat.unchecked_parser(get_args_parser)
        super().__init__(prog="trainkit", parents=[hydras], add_help=False, allow_abbrev=False)
        self.add_argument("--local-rank", "--local_rank", type=int, help="what torch.distributed.launch passes")
        self.add_argument("--trial", help=argparse.SUPPRESS)  # a file with the config that a sweep has composed

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            hint = suggest(unknown[0].partition("=")[0], compat.flags_of(self))
            self.error(
                f"unrecognized arguments: {' '.join(unknown)}. {hint} torchrun's flags go before -m trainkit.run"
            )
        for flag in ("shell_completion", "experimental_rerun"):
            if getattr(args, flag):
                self.error(f"Hydra's --{flag.replace('_', '-')} doesn't work under torchrun")
        return args

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def config_flags(args: argparse.Namespace) -> list[str]:
    """Give the flags that say where the configs are."""
    given = {"--config-path": args.config_path, "--config-name": args.config_name, "--config-dir": args.config_dir}
    return [f"{flag}={value}" for flag, value in given.items() if value]


def to_resume(argv: Sequence[str], out: Path | None, launch: Sequence[str]) -> str:
    """Give the command that resumes the job, fit for a shell. `launch` is what comes before the arguments."""
    kept = [word for word in argv if key_of(word) not in ("out", "train.stop_at", "--local-rank", "--local_rank")]
    return shlex.join([*launch, *kept, *([f"out={out}"] if out else [])])


def for_hydra(text: str, is_multirun: bool) -> str:
    """Check an override, and put the quotes around a path that trainkit lets a user leave out."""
    key, equals, value = text.partition("=")
    if not equals and not key.startswith("~"):
        remedy = "Write key=value, such as +recipe=fpn; a value with spaces needs quotes."
        raise InputError(f"{text!r} is no setting. {remedy}")
    name = key.lstrip("+")
    if name in PATHS and _is_bare_path(value):
        paths = value.split(",") if is_multirun and name != "out" else [value]
        value = ",".join(map(quoted, paths))
    return key + equals + value


def with_plus(text: str) -> str:
    """Put `++` before a section's key, so that one which the YAML lacks can be set. The signature checks it later."""
    key = text.partition("=")[0]
    return f"++{text}" if "." in key and key.partition(".")[0] in (*GROUPS, *SECTIONS) else text


def _is_bare_path(value: str) -> bool:
    return value not in ("", "null") and not value.startswith(("'", '"')) and "${" not in value


def quoted(text: str) -> str:
    """Put text in Hydra's quotes, unless its grammar takes it for text as it is."""
    is_plain = re.fullmatch(r"[A-Za-z/][\w./-]*", text, re.ASCII)
    if is_plain and text.lower() not in ("true", "false", "null", "inf", "nan"):
        return text
    return QuotedString(text, Quote.single).with_quotes()


def only_shows(args: argparse.Namespace) -> bool:
    """Tell whether the command asks for help or for the config, and runs nothing."""
    return bool(args.help or args.hydra_help or args.cfg or args.info)
