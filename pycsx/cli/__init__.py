"""The `pycsx` command: option parsing and printing around `pycsx.pipelines`.

A subcommand imports torch only when it runs, so that `--help` is fast.
"""

import pkgutil
import signal
import sys
import warnings

import click

from pycsx.cli.console import format_message, register_flags, show_warning

_COMMANDS = "demo info train encode decode measure recover mri ct deconvolve evaluate export bench"


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs: NAME is `run_NAME` in the module `pycsx.cli.NAME`."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        return (
            pkgutil.resolve_name(f"pycsx.cli.{name}:run_{name}") if name in self.commands else None
        )

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:  # click would exit with 1, as after an error
            sys.exit(128 + signal.SIGINT)


@click.group(
    cls=_LazyGroup,
    commands=dict.fromkeys(_COMMANDS.split()),
    context_settings={"show_default": True},
)
@click.pass_context
def app(context: click.Context) -> None:
    """Compressed sensing for PyTorch."""
    register_flags(context)


def main() -> None:
    """Run a command. Each error and warning is one line on standard error."""
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            app()
        except ModuleNotFoundError as error:
            sys.exit(format_message(f"this needs {error.name}: pip install 'pycsx[all]'"))
        except MemoryError as error:
            sys.exit(format_message(f"out of memory. {error}"))
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            sys.exit(format_message(f"{prefix}{error.strerror or error}"))
        except (ValueError, TypeError) as error:
            sys.exit(format_message(str(error)))
