"""The run folder and the log folder."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from engines.trust import UntrustedPath
from gateway.fleet.run_dir import RunDir, new_log_folder
from gateway.runtime.siblings import Siblings


@pytest.fixture
def base(monkeypatch):
    """pytest's own folder has too long a path for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def test_no_folder_is_made_where_every_user_could_replace_it(base):
    base.chmod(0o777)
    for make in (RunDir, lambda: new_log_folder(base)):
        with pytest.raises(UntrustedPath, match="every user"):
            make()
    assert not list(base.iterdir())
    with pytest.raises(UntrustedPath, match="every user"):
        Siblings(base)

    base.chmod(0o1777)
    with closing(RunDir()) as run_dir:
        modes = {folder.stat().st_mode & 0o777 for folder in (run_dir.path, new_log_folder(base))}
    assert modes == {0o700}


def test_only_the_run_folder_of_a_killed_gateway_is_cleared_away(base):
    (users := base / "kvgate-projects").mkdir()
    killed, running = RunDir(), RunDir()
    os.close(killed._presence)
    with closing(running), closing(RunDir()) as new:
        assert set(base.iterdir()) == {users, running.path, new.path}
