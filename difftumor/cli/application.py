"""The Typer application.

Each module in `commands` adds its own with `register(app)`. It imports its study only when it
runs, so that help appears at once.
"""

import importlib
import pkgutil

import typer

from difftumor.cli import commands
from difftumor.cli.running import global_options

app = typer.Typer(
    help="Differentiable tumor-growth simulation and Bayesian inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(global_options)
for _module in pkgutil.iter_modules(commands.__path__):
    importlib.import_module(f"{commands.__name__}.{_module.name}").register(app)
