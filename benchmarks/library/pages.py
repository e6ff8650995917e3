"""Report pages.

Each demo's report in headless Chromium, in frames 1,200 and 375 pixels wide, and printed. Wide
tables and plots may scroll within the page; the page itself must not. Screenshots and PDFs go to
`results/benchmarks/pages`.
"""

import html
import json
import os
import re
import subprocess
import tempfile

from benchmarks.harness import SCRATCH, Row, time_command
from difftumor.cli.commands.examples import STUDIES

PRINTED_WIDTH = 720  # pixels between the margins of an A4 page
PROBE = """<script>onload = () => { document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page, width}) => [
    page.documentElement.scrollWidth - width,
    page.defaultView.performance.getEntriesByType("resource").length,
    [...page.images].filter(image => !image.naturalWidth).length])) }</script>"""


def chromium(page, *options):
    quiet = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    quiet += ["--disable-component-update", "--disable-sync", "--hide-scrollbars"]
    quiet += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as profile:
        command = ["chromium", *quiet, f"--user-data-dir={profile}", *options, page.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def run():
    (folder := SCRATCH / "pages").mkdir(parents=True, exist_ok=True)
    for study in STUDIES:
        report = SCRATCH / "demos" / study / "report.html"
        if not report.exists():
            time_command("demo", study, "--out", report.parent)
        text = report.read_text()
        views = (
            (text, 1200),
            (text, 375),
            (text.replace("@media print", "@media all"), PRINTED_WIDTH),
        )
        frames = [
            f'<iframe width="{w}" srcdoc="{html.escape(page)}"></iframe>' for page, w in views
        ]
        (probe := folder / "probe.html").write_text("".join([*frames, PROBE]))
        found = json.loads(re.search(r"<body>(.*)</body>", chromium(probe, "--dump-dom"))[1])
        chromium(report, "--window-size=1000,7000", f"--screenshot={folder / study}.png")
        chromium(report, f"--print-to-pdf={folder / study}.pdf")
        overflow, requests, broken = (max(0, *column) for column in zip(*found, strict=True))
        measured = f"{overflow} px of overflow, {requests} requests, {broken} broken images"
        yield Row(study, measured, "none")
