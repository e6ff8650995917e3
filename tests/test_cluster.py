"""Real processes: sharing work, losing a peer, and resuming after a kill."""

import socket
import subprocess
import sys
import time

import jax
import pandas as pd
import pytest

from difftumor import load_result

OPAL = ("opal", "visits.csv", "--brain", "brain.nii.gz", "--models", "RD01", "--devices", "1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, cli):
    """The example's files, and in `alone` the result of one process with two devices."""
    folder = tmp_path_factory.mktemp("cluster") / "in"
    cli("example", "opal", "--out", folder)
    inputs = folder / "visits.csv", "--brain", folder / "brain.nii.gz"
    cli("opal", *inputs, "--models", "RD01", "--out", folder / "alone")
    return folder


@pytest.fixture
def start(folder):
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "difftumor", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=folder, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def start_pair(start, out):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [start("--cluster", f"127.0.0.1:{port},2,{r}", *OPAL, "--out", out) for r in (0, 1)]


def wait_for_work(process, checkpoint):
    while len(list(checkpoint.glob("*"))) < 2:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def assert_same_tables(folder, name):
    for key, table in load_result(folder / "alone").tables.items():
        pd.testing.assert_frame_equal(load_result(folder / name).tables[key], table, rtol=1e-6)


def test_two_processes_give_the_tables_of_one_and_only_the_first_writes(folder, start):
    pair = start_pair(start, "pair")
    said = [process.communicate(timeout=300) for process in pair]
    assert [process.returncode for process in pair] == [0, 0], said
    assert ["Report:" in output for output, _ in said] == [True, False]
    assert load_result(folder / "pair").run["processes"] == 2
    assert_same_tables(folder, "pair")


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_peer_ends_in_an_error(folder, start, lost):
    pair = start_pair(start, f"lost{lost}")
    wait_for_work(pair[lost], folder / f".lost{lost}.checkpoint-{lost}")
    pair[lost].kill()
    said = pair[1 - lost].communicate(timeout=200)[1]
    if lost == 0 and jax.__version_info__ < (0, 12):  # it aborts at once without its coordinator
        assert "distributed service detected fatal errors" in said
    else:
        assert "Another process of this job has stopped" in said
        assert pair[1 - lost].returncode == 4
    assert not (folder / f"lost{lost}").exists()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_tables(folder, start):
    first = start(*OPAL, "--out", "killed")
    wait_for_work(first, folder / ".killed.checkpoint-0")
    first.kill()
    first.wait()
    assert not (folder / "killed").exists()
    assert start(*OPAL, "--out", "killed").wait(timeout=300) == 0
    assert_same_tables(folder, "killed")
    assert not list(folder.glob(".killed*"))
