"""Two cores against one.

Importance sampling of the glioma model MD04 on the simulated rat, warm. One device is pinned to a
single core. The two processes are pinned to a core each, and joined over 127.0.0.1.
"""

import json
import os
import socket
import subprocess
import sys

from benchmarks.harness import Row, best_time


def work(cores, cluster):
    os.sched_setaffinity(0, json.loads(cores))
    import difftumor as dt
    from difftumor.studies.opal.example import SPACING, simulated_rat

    dt.configure(cluster=cluster or None)
    brain, tumors = simulated_rat()
    scenario = dt.Scenario(brain, tumors[10], SPACING, [2])
    problem = dt.Problem(dt.Glioma("MD04"), scenario, [16.0], dt.noise.Normal(sd=2.0))
    fits = []
    seconds = best_time(lambda: fits.append(dt.importance_sampling(problem)), repeats=2)
    print(json.dumps([seconds, fits[-1].log_evidence]))


def timed(*workers):
    commands = [[sys.executable, "-m", __name__, str(cores), cluster] for cores, cluster in workers]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    return max(json.loads(process.communicate()[0].splitlines()[-1]) for process in running)


def run():
    first, second = sorted(os.sched_getaffinity(0))[:2]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]},2"
    alone, evidence = timed(([first], ""))
    yield Row("one device", f"{alone:.1f} s")
    layouts = {
        "two devices": [([first, second], "")],
        "two processes": [([first], f"{address},0"), ([second], f"{address},1")],
    }
    for name, workers in layouts.items():
        seconds, found = timed(*workers)
        measured = (
            f"{alone / seconds:.2f} times as fast; log evidence within {abs(found - evidence):.0e}"
        )
        yield Row(name, measured, "1.7; the same to rounding")


if __name__ == "__main__":
    work(*sys.argv[1:])
