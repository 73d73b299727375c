"""The command line's flags, and its overrides as Hydra must get them."""

import argparse
import itertools
import re
from collections.abc import Sequence
from typing import NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainkit.cli.config import BUILT_IN, GROUPS, SECTIONS, folders, options
from trainkit.comm import compat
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


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            prog="trainkit",
            usage="%(prog)s [torchrun's flags] +recipe=NAME [key=value ...]",
            description="Or: torchrun [torchrun's flags] -m trainkit.run +recipe=NAME ...",
            add_help=False,
            allow_abbrev=False,
        )
        self.add_argument("overrides", nargs="*", help="settings, in Hydra's syntax")
        self.add_argument("--help", "-h", action="store_true", help="show this, and the given recipe's settings")
        self.add_argument("--cfg", "-c", choices=["job"], help="show the config and stop")
        self.add_argument("--resolve", action="store_true", help="with --cfg: fill in interpolations")
        self.add_argument("--config-dir", "-cd", help="a folder of your own with recipe/, optimizer/ or scheduler/")
        self.add_argument("--multirun", "-m", action="store_true", help="run a job for each of key=a,b,c in turn")
        self.add_argument("--local-rank", "--local_rank", type=int, help="what torch.distributed.launch passes")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            hint = suggest(unknown[0].partition("=")[0], compat.flags_of(self))
            self.error(
                f"unrecognized arguments: {' '.join(unknown)}. {hint} torchrun's flags go before -m trainkit.run"
            )
        return args

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.")


def help_text(args: argparse.Namespace) -> str:
    groups = "\n".join(f"  {group}: {', '.join(options(group, args.config_dir))}" for group in GROUPS)
    _, _, keys = (BUILT_IN / "config.yaml").read_text().partition("- _self_\n")
    text = f"{Parser().format_help()}\ngroups:\n{groups}\n\nsettings and their defaults:\n{keys}"
    recipes = [override.partition("=")[2] for override in args.overrides if override.lstrip("+").startswith("recipe=")]
    if not recipes:
        return text
    for folder in folders(args.config_dir):
        path = folder / "recipe" / f"{recipes[-1]}.yaml"
        if path.is_file():
            return f"{text}\n{path.read_text().replace('@package _global_', f'+recipe={recipes[-1]}')}"
    return text


def sweep(args: argparse.Namespace) -> list[list[str]]:
    """The overrides of each job."""
    choices = [_choices(override, args.multirun) for override in args.overrides]
    return [list(overrides) for overrides in itertools.product(*choices)]


def _choices(text: str, is_multirun: bool) -> list[str]:
    """An override for each value that `text` gives."""
    key, equals, value = text.partition("=")
    if not equals and not key.startswith("~"):
        remedy = "Write key=value, such as +recipe=fpn; a value with spaces needs quotes."
        raise InputError(f"{text!r} is no setting. {remedy}")
    name = key.lstrip("+")
    if name in PATHS and _is_bare_path(value):
        paths = value.split(",") if is_multirun and name != "out" else [value]
        value = ",".join(map(_quoted, paths))
    if "." in key and key.partition(".")[0] in (*GROUPS, *SECTIONS):
        key = f"++{key}"  # so that arguments which the YAML leaves out can be set; the signature checks them later
    elif key == "recipe":
        key = "+recipe"

    quoting = f"To pass the value as text, quote it twice: \"{name}='{value}'\""
    try:
        (override,) = OverridesParser.create().parse_overrides([key + equals + value])
    except HydraException:
        raise InputError(f"can't read {text}. {quoting}") from None
    if not override.is_sweep_override():
        return [key + equals + value]
    if is_multirun and override.is_discrete_sweep():
        return [f"{key}={choice}" for choice in override.sweep_string_iterator()]
    raise InputError(f"{text} gives several values. To run each, add --multirun; a list is {name}=[{value}]. {quoting}")


def _is_bare_path(value: str) -> bool:
    return value not in ("", "null") and not value.startswith(("'", '"')) and "${" not in value


def _quoted(text: str) -> str:
    """In Hydra's grammar a quote is escaped, and backslashes are doubled only before a quote."""
    doubled = re.sub(r"\\+(?='|$)", lambda backslashes: 2 * backslashes[0], text)
    escaped = doubled.replace("'", "\\'")
    return f"'{escaped}'"
