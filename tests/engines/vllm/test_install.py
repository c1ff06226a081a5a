import pytest

from engines.errors import SetupError
from engines.versions import GPU_SET
from engines.vllm import install as installer


@pytest.fixture
def earlier_installation(tmp_path):
    """The folder as kvgate 0.1.0 leaves it, with no audio packages."""
    venv = installer._venv_folder(GPU_SET, tmp_path)
    (venv / "bin").mkdir(parents=True)
    for name in ("bin/python", "bin/vllm", "installed-by-kvgate-v1"):
        (venv / name).touch()
    return venv


def test_an_earlier_installation_gets_the_audio_packages_once(earlier_installation, monkeypatch):
    commands = []
    monkeypatch.setattr(installer, "_run", lambda *words, **_: commands.append(words) or "")
    for _ in range(2):
        assert installer.install(GPU_SET, earlier_installation.parent, print).exists()
    assert sum(f"vllm[audio]=={GPU_SET.vllm}" in command for command in commands) == 1


def test_an_earlier_installation_still_serves_without_a_package_index(
    earlier_installation, monkeypatch
):
    def fail(*words, **options):
        raise SetupError("Installing the engine failed.", "")

    said = []
    monkeypatch.setattr(installer, "_run", fail)
    assert installer.install(GPU_SET, earlier_installation.parent, said.append).exists()
    assert "may be unable to read audio" in said[-1]
