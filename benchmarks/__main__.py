"""Run benchmarks, and write their tables to docs/benchmarks.

python -m benchmarks                 # all
python -m benchmarks glioma          # one study
python -m benchmarks glioma.peers    # one topic
"""

import importlib
import platform
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import PAGES

ROOT = Path(__file__).parent


def topics():
    modules = sorted(ROOT.glob("*/*.py"))
    return [f"{m.parent.name}.{m.stem}" for m in modules if "\ndef run(" in m.read_text()]


def hardware():
    import jax

    devices = jax.devices()
    kind = devices[0].device_kind
    if kind == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        kind = f"core{'s' * (len(devices) > 1)} of {model[1] if model else platform.machine()}"
    return f"{len(devices)} {kind}, JAX {jax.__version__}"


def measure(topic):
    """One topic's section: its method, command, hardware and figures."""
    import difftumor

    difftumor.configure()
    module = importlib.import_module(f"benchmarks.{topic}")
    title, _, method = module.__doc__.strip().partition("\n")
    lines = [f"## {title.rstrip('.')}", method, ""]
    lines += [f"`python -m benchmarks {topic}` on {hardware()}.", ""]
    lines += ["| what | measured | target |", "|---|---|---|"]
    for row in module.run():
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"


def write(topic, section):
    study = topic.partition(".")[0]
    page = PAGES / f"{study}.md"
    old = re.split(r"\n(?=## )", page.read_text())[1:] if page.exists() else []
    sections = {re.search(r"-m benchmarks (\S+)`", text)[1]: text for text in [*old, section]}
    current = [sections[name] for name in topics() if name in sections]
    PAGES.mkdir(exist_ok=True)
    page.write_text("\n".join([f"# Benchmarks: {study}\n", *current]))


def main(wanted):
    chosen = [t for t in topics() if not wanted or {t, t.partition(".")[0]} & set(wanted)]
    if not chosen:
        sys.exit(f"Choose from: {', '.join(topics())}")
    if len(chosen) == 1:
        return write(chosen[0], measure(chosen[0]))
    # A process each, so that none gains from what another compiled.
    failed = [t for t in chosen if subprocess.call([sys.executable, "-m", "benchmarks", t])]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
