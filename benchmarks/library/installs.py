"""Installs.

Clean environments outside the checkout. The wheel and the last commit are installed with plain pip,
and every demo runs in each.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row
from difftumor.cli.commands.examples import STUDIES

ROOT = Path(__file__).parents[2]
UV = ROOT / ".uv" / "bin" / "uv"


def run():
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:

        def call(*command, check=True):
            return subprocess.run(command, cwd=folder, env=clean, stdout=sys.stderr, check=check)

        call(UV, "build", "--quiet", "--python", sys.executable, "--wheel", "-o", folder, ROOT)
        wheel, python = next(Path(folder).glob("*.whl")), Path(folder, "env", "bin", "python")
        pip = python, "-m", "pip", "install", "--quiet"
        ways = {
            "the wheel": (*pip, wheel),
            "a git URL": (*pip, f"git+{ROOT.as_uri()}"),
        }
        for name, install in ways.items():
            call(sys.executable, "-m", "venv", "--clear", "env")
            call(*install)
            command = python.with_name("difftumor")
            passed = [s for s in STUDIES if not call(command, "demo", s, check=False).returncode]
            yield Row(f"demos that run from {name}", f"{len(passed)} of {len(STUDIES)}", "all")
