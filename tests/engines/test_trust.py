"""Which files and folders are trusted, in the places where users really keep them."""

import grp
import os
import struct
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from engines import trust
from engines.trust import UntrustedPath, make_private_folder, require_trusted

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")

ANN, BOB, LAB, STRANGERS = 4001, 4002, 5000, 5001
GROUPS = {0: "root", ANN: "ann", BOB: "bob", LAB: "lab", STRANGERS: "strangers"}


@pytest.fixture(autouse=True)
def as_ann(monkeypatch):
    """Ann has a private group, and is in the lab's."""
    monkeypatch.setattr(os, "geteuid", lambda: ANN)
    monkeypatch.setattr(trust, "_own_groups", lambda: {ANN, LAB, 2000})
    monkeypatch.setattr(trust, "_user_name", {0: "root", ANN: "ann", BOB: "bob"}.get)
    monkeypatch.setattr(grp, "getgrgid", lambda gid: grp.struct_group((GROUPS[gid], "", gid, [])))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])


def make(path, owner, group, mode):
    path.touch() if path.suffix else path.mkdir()
    os.chown(path, owner, group)
    path.chmod(mode)
    return path


def mount(monkeypatch, volume):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint=volume)])


@pytest.mark.parametrize(
    ("folder", "file"),
    [
        pytest.param((ANN, ANN, 0o775), (ANN, ANN, 0o664), id="umask 002 and a private group"),
        pytest.param((0, 0, 0o755), (0, 0, 0o664), id="root's"),
        pytest.param((0, 0, 0o1777), (ANN, LAB, 0o644), id="in /tmp"),
        pytest.param((BOB, LAB, 0o2770), (ANN, LAB, 0o640), id="in a project folder"),
        pytest.param((0, 2000, 0o2775), (ANN, 2000, 0o660), id="a group with no accounts"),
    ],
)
def test_ordinary_places_are_trusted(tmp_path, folder, file):
    require_trusted(make(make(tmp_path / "folder", *folder) / "a.yaml", *file))


@pytest.mark.parametrize(
    ("folder", "file", "cause"),
    [
        ((0, 0, 0o1777), (BOB, BOB, 0o644), "belongs to bob"),
        ((ANN, ANN, 0o755), (ANN, ANN, 0o666), "written by every user"),
        ((BOB, LAB, 0o2770), (ANN, LAB, 0o660), "written by the group lab"),
        ((ANN, ANN, 0o777), (ANN, ANN, 0o600), "every user can replace"),
    ],
)
def test_what_others_can_change_is_refused(tmp_path, folder, file, cause):
    with pytest.raises(UntrustedPath, match=cause):
        require_trusted(make(make(tmp_path / "folder", *folder) / "a.yaml", *file))


def test_a_group_with_a_second_member_is_not_private(tmp_path, monkeypatch):
    monkeypatch.setattr(grp, "getgrgid", lambda gid: grp.struct_group(("ann", "", gid, ["bob"])))
    with pytest.raises(UntrustedPath, match="the group ann"):
        require_trusted(make(tmp_path / "a.yaml", ANN, ANN, 0o664))


def test_a_stranger_who_took_a_name_in_tmp_first_is_not_trusted(tmp_path):
    taken = make(make(tmp_path / "tmp", 0, 0, 0o1777) / "cache", BOB, STRANGERS, 0o1777)
    with pytest.raises(UntrustedPath, match="cache belongs to bob"):
        require_trusted(make(taken / "mine", ANN, ANN, 0o700))


def test_a_link_is_judged_with_its_target(tmp_path):
    (link := tmp_path / "link").symlink_to(make(tmp_path / "a.yaml", ANN, ANN, 0o600).name)
    require_trusted(link)
    os.lchown(link, BOB, LAB)
    with pytest.raises(UntrustedPath, match="link belongs to bob"):
        require_trusted(link)
    target = make(make(tmp_path / "open", ANN, ANN, 0o777) / "b.yaml", ANN, ANN, 0o600)
    (link := tmp_path / "other").symlink_to(target)
    with pytest.raises(UntrustedPath, match="every user can replace"):
        require_trusted(link)


def test_the_file_that_was_opened_is_judged_and_not_its_successor(tmp_path):
    with make(tmp_path / "a.yaml", BOB, BOB, 0o644).open() as file:
        make(tmp_path / "b.yaml", ANN, ANN, 0o644).replace(file.name)
        with pytest.raises(UntrustedPath, match="belongs to bob"):
            require_trusted(Path(file.name), file.fileno())


def test_an_access_control_list_counts(tmp_path, monkeypatch):
    entries = [(1, 6, 0), (2, 6, BOB), (4, 4, 0), (16, 6, 0), (32, 0, 0)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    monkeypatch.setattr(os, "getxattr", lambda path, name: acl)
    with pytest.raises(UntrustedPath, match="written by bob"):
        require_trusted(make(tmp_path / "a.yaml", ANN, ANN, 0o660))


@pytest.mark.parametrize(
    ("volume", "file"),
    [
        pytest.param((0, LAB, 0o2775), (ANN, LAB, 0o660), id="fsGroup"),
        pytest.param((0, 0, 0o777), (0, 0, 0o644), id="a ConfigMap"),
        pytest.param((BOB, BOB, 0o775), (BOB, BOB, 0o664), id="a folder of the host's user"),
    ],
)
def test_a_containers_volume_is_trusted(tmp_path, monkeypatch, volume, file):
    path = make(make(tmp_path / "volume", *volume) / "a.yaml", *file)
    with pytest.raises(UntrustedPath):
        require_trusted(path)
    mount(monkeypatch, path.parent)
    require_trusted(path)
    os.chown(path, 4003, 4003)
    with pytest.raises(UntrustedPath, match="belongs to"):
        require_trusted(path)


def test_pipes_and_missing_files_are_left_to_their_readers(tmp_path):
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer):
        for path in (f"/dev/fd/{reader}", os.devnull, tmp_path / "missing"):
            assert require_trusted(Path(path)) is None


def test_a_new_folder_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        make_private_folder(tmp_path / "a/b")
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("a", "a/b")] == [0o700] * 2
    with pytest.raises(UntrustedPath, match="belongs to bob"):
        make_private_folder(make(tmp_path / "bobs", BOB, BOB, 0o700))
