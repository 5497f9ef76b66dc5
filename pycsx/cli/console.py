"""Everything that the commands print."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from pycsx._core.text import format_json

# Library messages refer to an argument as `name` or `name=value`.
_ARGUMENT = re.compile(r"""`(\w+)(?:=["']?([^`"']+)["']?)?`""")
_flags: dict[str, tuple[str, str | None]] = {}  # by argument name: the flag and its negation


def register_flags(context: click.Context) -> None:
    """Record the flags of the subcommand that is about to run."""
    group: Any = context.command
    _flags.clear()
    for parameter in group.get_command(context, context.invoked_subcommand).params:
        _flags[parameter.name] = parameter.opts[0], next(iter(parameter.secondary_opts), None)


def replace_argument_names(text: str) -> str:
    """Replace each Python argument that `text` refers to with the running subcommand's flag."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in _flags:
            return match[0]
        flag, negation = _flags[name]
        if value == "False":
            return negation or f"no {flag}"
        return flag if value in (None, "True") else f"{flag} {value}"

    return _ARGUMENT.sub(format_flag, text)


def escape_line(text: str) -> str:
    """Replace control characters, which text from a file could use to command the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def format_message(text: str) -> str:
    """Return an error or warning as one line."""
    return f"pycsx: {escape_line(replace_argument_names(' '.join(text.split())))}"


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not abort a capture
        print(format_message(f"warning: {message}"), file=sys.stderr)


def print_result(as_json: bool, text: str, /, *, stderr: bool = False, **fields: object) -> None:
    """Print `text`, or with `as_json` the `fields` as one object."""
    lines = format_json(fields) if as_json else text
    escaped = "\n".join(map(escape_line, lines.split("\n")))
    print(escaped, file=sys.stderr if stderr else None, flush=True)


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a progress bar by a fraction.

    The bar appears on a terminal at the first call, unless that call completes the job.
    """

    @functools.cache
    def start_bar() -> Callable[[float], None]:
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        task = bar.add_task(label, total=1)
        stack.callback(bar.live.stop)
        bar.start()
        return functools.partial(bar.advance, task)

    def update_bar(fraction: float) -> None:
        if fraction < 1 and sys.stderr.isatty():
            start_bar()(fraction)

    with contextlib.ExitStack() as stack:
        yield update_bar
