import subprocess
import sys
import zipfile

import pytest

from tests.support.processes import BIN, ROOT


def test_the_wheel_holds_every_source_file_and_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        packed = set(archive.namelist())
    sources = {
        str(path.relative_to(ROOT))
        for package in ("gateway", "engines", "loadtests")
        for path in (ROOT / package).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert sources <= packed
    usage = subprocess.check_output([sys.executable, "-m", "gateway", "serve", "-h"], cwd="site")
    assert b"--static-backends" in usage


@pytest.mark.deploy
@pytest.mark.timeout(600)
def test_uv_can_resolve_the_project(monkeypatch, tmp_path):
    """`uv run` resolves every extra for every platform first, which pip never does."""
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    command = [BIN / "uv", "lock", "--dry-run", "--project", ROOT, "--python", sys.executable]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr
