"""Commands that are given a path which their user may not enter or write."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import BIN, require

BENCH = "bench --simulate 1 --seconds 1"


def kvgate(words):
    # Root's capabilities would override the folders' permissions.
    drop = [require("setpriv"), "--bounding-set=-all"] if os.geteuid() == 0 else []
    command = [*drop, BIN / "kvgate", *words.split()]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("doctor --config shut/k.yaml", "shut/k.yaml: Permission denied. Check the path."),
        ("doctor ./m --port 0 --cache-dir shut/kv", "FAILED KV tiers: You can't write in"),
        ("key list --config shut/k.yaml", "shut/k.yaml: Permission denied."),
        ("usage --data-dir shut/data", "shut/data: Permission denied."),
        (f"{BENCH} --json shut/out.json", "Can't write shut/out.json."),
        (f"{BENCH} --json /dev/full", "Can't write /dev/full: No space left on device."),
    ],
)
def test_a_path_that_cannot_be_used_is_named_in_one_line(words, said):
    Path("m").mkdir()
    Path("shut").mkdir(0)
    result = kvgate(words)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert said in result.stdout + result.stderr


def test_a_command_works_in_a_folder_that_its_user_may_not_read(monkeypatch):
    """This is what `sudo -u kvgate kvgate ...` does from a private home folder."""
    (home := Path("home").absolute()).mkdir()
    monkeypatch.chdir(home)
    home.chmod(0)
    used, benched = kvgate("usage"), kvgate(f"{BENCH} chat")
    home.chmod(0o700)
    assert used.stdout.startswith("Nothing has been used")
    assert benched.returncode == 0, benched.stderr


def test_printing_the_figures_needs_no_writable_folder(monkeypatch):
    Path("read-only").mkdir(0o500)
    monkeypatch.chdir("read-only")
    assert json.loads(kvgate(f"{BENCH} --json -").stdout)["simulated"]
