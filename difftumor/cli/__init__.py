"""The command line: arguments in, one study call, exit code out."""

import atexit
import gc
import io
import sys

import lazy_loader

from difftumor.cli.interruption import handle_interruption

# `app` loads at first use, so that `main` handles Ctrl-C during its imports.
__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"application": ["app"]})


def main() -> None:
    with handle_interruption():
        # Collecting among the libraries' objects, as they load and at exit, takes over a second.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no π
        from difftumor.cli.application import app

        app(prog_name="difftumor")
