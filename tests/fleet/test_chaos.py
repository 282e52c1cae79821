"""The short form of `python -m ops.chaos`."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest


def chaos(options):
    command = [sys.executable, "-m", "ops.chaos", "--pace", "1", *options.split()]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            return process.communicate()[0], process.returncode
        finally:
            process.send_signal(signal.SIGINT)  # If the test is cut short, it still stops its servers.


@pytest.mark.timeout(360)
def test_the_fleet_outlasts_every_kind_of_fault():
    report, status = chaos("--runs 60 --rounds 1")
    assert (status, report.count("\nok ")) == (0, 8), report


@pytest.mark.timeout(360)
def test_without_fencing_a_paused_worker_pays_twice():
    """A pause that finds all of a worker's runs within a payment leaves nothing to repeat, so it has several tries."""
    for seed in range(1, 5):
        report, status = chaos(f"--seed {seed} --runs 30 --rounds 2 --only pause-worker --patience 3 --unfenced")
        if status:
            break
    assert status == 1 and "FAILED  no unsafe effect ran twice" in report, report
    shutil.rmtree(re.search(r"books are in (.*)\.", report)[1])
