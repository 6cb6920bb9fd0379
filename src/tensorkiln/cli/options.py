"""Options that several commands share."""

import argparse
import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping

from tensorkiln.errors import ClusterError, TensorkilnError

_FLAGS = {"`workers`": "-n", "gpus=True": "--gpus", "`spark` to train": "--spark to run"}


def at_least(least: int, most: float = math.inf) -> Callable[[str], int]:
    """Makes an argparse type for a whole number within these bounds."""
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"

    def count(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, but got {text!r}")
        return int(text)

    return count


def add_spark(parser: argparse.ArgumentParser) -> None:
    def master(text: str) -> str:
        if not text.strip():
            raise argparse.ArgumentTypeError("expected the URL of a master, but got nothing")
        return text

    parser.add_argument(
        "--spark", type=master, metavar="MASTER", help="use the executors of this master or sc:// server"
    )


def with_flags(message: str) -> str:
    """Rewords a message that names Python's arguments, so that it names the command's flags."""
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message


@contextlib.contextmanager
def in_flags() -> Iterator[None]:
    try:
        yield
    except ClusterError as error:
        raise ClusterError(with_flags(str(error))) from None


@contextlib.contextmanager
def reworded(phrases: Mapping[str, str | Callable[[re.Match[str]], str]]) -> Iterator[None]:
    """Rewords any of our errors, with a command's own patterns and what replaces them."""
    try:
        yield
    except TensorkilnError as error:
        message = str(error)
        for pattern, replacement in phrases.items():
            message = re.sub(pattern, replacement, message)
        error.args = (message,)
        raise
