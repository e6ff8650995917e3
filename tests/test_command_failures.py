"""A conflict, a full disk or Ctrl-C ends a command with one message, and loses no file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from difftumor import load_result

CONFIG = 'model = "exponential"\n[time]\nend = 10\nreports = 5\n[parameters]\ngrowth_rate = {}\n'
FIELD_CONFIG = """\
model = "haptotaxis"
time = { end = 1, reports = 10 }
domain = { shape = 40, spacing = 0.025 }
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture(autouse=True)
def enter_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("slow.toml").write_text(CONFIG.format(0.1))
    Path("fast.toml").write_text(CONFIG.format(0.2))


def run_after(setup, *arguments):
    """Run a command in a new process, after the Python statements `setup`."""
    program = f"{setup}\nfrom difftumor.cli import main\nmain()"
    command = [sys.executable, "-B", "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def assert_interrupted(setup):
    # A background job inherits SIG_IGN.
    setup = f"import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n{setup}"
    process = run_after(setup, "simulate", "slow.toml")
    assert process.returncode == 130
    assert process.stderr == "Interrupted. Run the same command again to resume.\n"


def list_names():
    return sorted(path.name for path in Path().iterdir() if path.suffix != ".toml")


def test_a_conflict_keeps_both_results(cli):
    for _ in range(2):
        assert cli("simulate", "slow.toml", "--out", "out").exit_code == 0
    outcome = cli("simulate", "fast.toml", "--out", "out")
    assert outcome.exit_code == 2 and "out-2 instead" in outcome.stderr
    assert list(load_result("out").run["inputs"]) == ["slow.toml"]
    assert list(load_result("out-2").run["inputs"]) == ["fast.toml"]
    for command in "demo", "example":
        assert cli(command, "simulate", "--out", "out").exit_code == 2
    assert list_names() == ["out", "out-2"]


@posix_only
def test_a_full_disk_gives_one_message_and_the_next_run_works(cli, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    Path("fields.toml").write_text(FIELD_CONFIG)
    arguments = "simulate", "fields.toml", "--out", "out"
    setup = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
    process = run_after(setup, *arguments)
    assert process.returncode == 5 and list_names() == []
    assert process.stderr.startswith("Error: out: ") and process.stderr.count("\n") == 1
    assert cli(*arguments).exit_code == 0
    assert Path("out/fields.nc").stat().st_size > 8000


@posix_only
@pytest.mark.parametrize(
    ("event", "name"), [("import", "typer"), ("import", "jaxlib"), ("open", "report.html")]
)
def test_ctrl_c_gives_one_message_and_leaves_nothing(event, name):
    assert_interrupted(f"""
import sys
def interrupt(event, arguments):
    if event == {event!r} and str(arguments[0]).endswith({name!r}):
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)""")
    assert list_names() == []


@posix_only
def test_ctrl_c_that_a_garbage_collector_callback_discards_is_raised_again():
    assert_interrupted("""
import gc, os
def interrupt(*_):
    if os.path.exists("results"):
        gc.callbacks.remove(interrupt)
        signal.raise_signal(signal.SIGINT)
gc.callbacks.append(interrupt)""")
    assert list_names() == []
