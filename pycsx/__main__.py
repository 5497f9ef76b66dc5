"""The process of the `pycsx` command.

Garbage collection while torch is imported, and the interpreter's teardown, would take about a
second, which is longer than most jobs.
"""

import atexit
import gc
import os
import sys


def main() -> None:
    """Run the command line, and end the process without destroying its objects."""
    module_count, exit_status = 0, None

    def freeze_imported_objects(phase: str, _: object) -> None:
        """Exempt the survivors of a collection during imports from all later collections."""
        nonlocal module_count
        if phase == "stop" and len(sys.modules) > module_count:
            module_count = len(sys.modules)
            gc.freeze()

    @atexit.register  # the first handler to be registered is the last to run
    def skip_teardown() -> None:
        if exit_status is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(exit_status)

    gc.callbacks.append(freeze_imported_objects)
    from pycsx import cli

    try:
        cli.main()
    except SystemExit as request:
        exit_status = 1 if isinstance(request.code, str) else request.code or 0
        raise


if __name__ == "__main__":
    main()
