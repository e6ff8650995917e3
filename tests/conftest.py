import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from typer.testing import CliRunner

import difftumor
from difftumor.cli import app

SLOWEST_FILES = ("tests/test_docs.py", "tests/test_every_model.py", "tests/studies/test_opal.py")
# Their programs take far longer to compile than to run.
UNOPTIMIZED_DIRECTORIES = ("equations", "models", "solvers")

# Most test time is compilation. Subprocesses and notebook kernels inherit XLA_FLAGS.
if not os.environ.get("DIFFTUMOR_TEST_OPTIMIZED"):
    os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=1 {os.getenv('XLA_FLAGS', '')}"
gc.set_threshold(50_000)  # as the command line does: tracing makes many short-lived objects
difftumor.configure(devices=2)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run `SLOWEST_FILES` first, so that all workers finish at about the same time."""
    ranks = {path: rank for rank, path in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.nodeid.partition("::")[0], len(ranks)))


@pytest.fixture(scope="module", autouse=True)
def set_optimization_level(request):
    """Compile at LLVM optimization level 0 in `UNOPTIMIZED_DIRECTORIES`."""
    if not os.environ.get("DIFFTUMOR_TEST_OPTIMIZED"):
        is_unoptimized = request.path.parent.name in UNOPTIMIZED_DIRECTORIES
        jax.config.update("jax_disable_most_optimizations", is_unoptimized)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which the project does not hold."""
    if not os.environ.get("DIFFTUMOR_DATA"):
        pytest.skip("set DIFFTUMOR_DATA to the folder of public data sets")
    return Path(os.environ["DIFFTUMOR_DATA"])


@pytest.fixture(scope="session")
def cli():
    """Runs a command in this process; the result has `exit_code`, `stdout` and `stderr`."""
    runner = CliRunner()
    return lambda *arguments: runner.invoke(app, list(map(str, arguments)), catch_exceptions=False)
