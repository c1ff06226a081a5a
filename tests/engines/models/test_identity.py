import hashlib
import os
import shutil
import threading
from concurrent.futures import CancelledError

import pytest

from engines.models import identity
from engines.models.files import ModelFiles
from engines.models.identity import WeightsChanged, weights_digest

COMMIT = "c" * 40


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(identity, "PIECE_BYTES", 64)
    monkeypatch.setattr(identity, "READ_BYTES", 16)
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(bytes(150))
    return folder


def overwrite(file, place):
    """Change one byte, and keep the file's size and mtime."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(place)
        opened.write(b"x")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_every_byte_counts(model):
    digests = {weights_digest(model)}
    for place in range(150):
        overwrite(model / "model.safetensors", place)
        digests.add(weights_digest(model))
    assert len(digests) == 151


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("adapter_config.json", True),
        ("modeling_custom.py", True),
        ("chat_template.jinja", True),
        ("consolidated.safetensors", True),
        ("2_Dense/model.safetensors", True),
        ("README.md", False),
        ("optimizer.pt", False),
        ("eval_results.json", False),
        ("checkpoint-500/model.safetensors", False),
    ],
)
def test_a_copy_is_the_same_model_until_a_file_that_an_engine_loads_is_added(model, name, counts):
    copy = shutil.copytree(model, model.with_name("copy"))
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("new")
    assert (weights_digest(copy) != weights_digest(model)) == counts


def test_a_gguf_model_is_known_by_all_of_its_shards(model):
    first, second = (model / f"m-0000{n}-of-00002.gguf" for n in (1, 2))
    first.write_text("one")
    second.write_text("two")
    before = weights_digest(first)
    overwrite(second, 0)
    assert weights_digest(first) != before


def test_a_second_start_reads_only_the_files_that_changed(model, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_SECONDS", -1)
    before = weights_digest(model)
    read, digest_of_piece = set(), identity._digest_of_piece
    monkeypatch.setattr(identity, "_digests", {})
    monkeypatch.setattr(
        identity, "_digest_of_piece", lambda *piece: read.add(piece[0]) or digest_of_piece(*piece)
    )
    assert weights_digest(model) == before
    assert not read
    (model / "config.json").write_text('{"rope_theta": 1}')
    assert weights_digest(model) != before
    assert read == {str(model / "config.json")}


def test_a_folder_that_is_being_written_has_no_digest(model, monkeypatch):
    def write_meanwhile(*piece):
        (model / "late.safetensors").touch()
        return b""

    monkeypatch.setattr(identity, "_digest_of_piece", write_meanwhile)
    with pytest.raises(WeightsChanged):
        weights_digest(model)


def test_reading_can_be_stopped(model):
    stop = threading.Event()
    stop.set()
    with pytest.raises(CancelledError):
        weights_digest(model, stop=stop)


@pytest.mark.parametrize("edit", ["config.json", "model.safetensors"])
def test_a_snapshot_is_known_by_its_commit_until_it_is_edited(model, edit):
    repository = model.parent / "hub/models--org--m"
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "refs", repository / "blobs"):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    blobs = {"config.json": hashlib.sha1(b"blob 2\0{}").hexdigest(), "model.safetensors": "a" * 64}
    for name, blob in blobs.items():
        (snapshot / name).symlink_to(shutil.copy(model / name, repository / "blobs" / blob))
    environment = {"HF_HUB_CACHE": str(repository.parent)}
    assert weights_digest("org/m", environment) == COMMIT
    assert weights_digest("org/other", environment) is None
    if edit == "model.safetensors":
        (snapshot / edit).unlink()
    (snapshot / edit).write_text("edited")
    assert weights_digest("org/m", environment) == weights_digest(snapshot) != COMMIT


def test_weights_that_are_saved_through_a_snapshots_link_are_other_weights(model):
    snapshot = model.parent / "hub/models--org--m/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    blob = shutil.copy(model / "model.safetensors", model / hashlib.sha256(bytes(150)).hexdigest())
    (link := snapshot / "model.safetensors").symlink_to(blob)
    while link.stat().st_ctime_ns <= link.lstat().st_ctime_ns:
        link.chmod(0o600)
    assert weights_digest(ModelFiles(snapshot, COMMIT)) == COMMIT
    overwrite(link, 0)
    assert weights_digest(ModelFiles(snapshot, COMMIT)) != COMMIT
