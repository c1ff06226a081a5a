import subprocess
import sys
import zipfile

from tests.support.processes import ROOT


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
