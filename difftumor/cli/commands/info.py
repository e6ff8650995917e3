"""`info`: what a run on this machine would use."""

from importlib import metadata

import typer

from difftumor.cli.options import Devices
from difftumor.cli.running import session


def register(app: typer.Typer) -> None:
    app.command()(info)


def info(devices: Devices = None) -> None:
    """Print the devices, precision and compilation cache."""
    import jax

    from difftumor.core import runtime

    with session(devices):
        active = runtime.active_devices()
        lines = {
            "version": f"{metadata.version('difftumor')}, on JAX {jax.__version__}",
            "devices": f"{len(active)} × {active[0].device_kind}",
            "memory": f"{runtime.free_memory() / 2**30:.1f} GB free per device",
            "process": f"{jax.process_index() + 1} of {jax.process_count()}",
            "precision": jax.numpy.result_type(float),
            "cache": jax.config.values["jax_compilation_cache_dir"],
        }
    typer.echo("\n".join(f"{name:10} {value}" for name, value in lines.items()))
