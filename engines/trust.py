"""Decides whether a file or a folder can be trusted: nobody but this user and root may change it.

Its parent folders may be writable by a group, as a team's project folder is. That is safe, because
a file that a colleague puts in its place belongs to the colleague, and so is refused.

Every call here blocks, so the gateway makes it in a thread.
"""

import grp
import os
import pwd
import shlex
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from engines.errors import SetupError

# An entry of a POSIX access control list is a tag, permissions and an id. See acl(5).
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP = 2, 4, 8


class UntrustedPath(SetupError):
    """Somebody else owns the file or folder, or can change it."""


def require_trusted(path: Path, descriptor: int | None = None) -> None:
    """Raise UntrustedPath if somebody other than this user or root owns the path or can write it.

    Pass the `descriptor` of a file that is open, so that no swap can come between the check and
    the reading. A path that can't be reached passes, since using it will name the real fault.
    """
    path = path.absolute()
    try:
        status = path.stat() if descriptor is None else os.fstat(descriptor)
    except OSError:
        return
    real = path.resolve()
    rules = _Rules(real)
    if not rules.trusts_user(status.st_uid):
        cause = f"{path} belongs to {_user_name(status.st_uid)}, so it is not trusted."
        raise UntrustedPath(cause, "Use one that you or root own.")
    # Anybody can write /dev/null, which changes nothing for its readers.
    if not stat.S_ISCHR(status.st_mode) and (writer := rules.other_writer(real, status)):
        cause = f"{path} can be written by {writer}, so it is not trusted."
        raise UntrustedPath(cause, f"Check it, and run `chmod go-w {shlex.quote(str(real))}`.")
    for step in _way_to(path):
        if step != real:
            rules.require_safe_step(step, path)


def make_private_folder(path: Path) -> None:
    """Make a folder that only this user can open, or check that the one there is trusted.

    This raises UntrustedPath, or the OSError of a folder that can't be made.
    """
    # With `parents=True`, a umask of 000 would leave the folders above it open to everybody.
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
    require_trusted(path)


class _Rules:
    """Says which users and groups may write one path without making it untrusted.

    In a container, a mounted volume often belongs to another user id, or is writable by everybody.
    Whoever started the container chose that, so the volume's own owner, group and mode are accepted
    for the files on it.
    """

    def __init__(self, real: Path) -> None:
        self._users = {0, os.geteuid()}
        if os.geteuid() == 0 and os.environ.get("SUDO_UID", "").isdecimal():
            self._users.add(int(os.environ["SUDO_UID"]))
        self._groups: set[int] = set()
        self._open_volume: Path | None = None
        if volume := _container_volume(real):
            status = volume.stat()
            self._users.add(status.st_uid)
            self._groups.add(status.st_gid)
            if _is_open_to_all(status):
                self._open_volume = volume

    def trusts_user(self, uid: int) -> bool:
        return uid in self._users

    def other_writer(self, real: Path, status: os.stat_result) -> str | None:
        """Name somebody else whom the permissions allow to write."""
        if self._is_on_open_volume(real):
            return None
        if status.st_mode & stat.S_IWOTH:
            return "every user"
        # Without the group's write bit, no entry of an access control list allows writing either.
        if not status.st_mode & stat.S_IWGRP:
            return None
        for tag, number in _acl_writers(real):
            if tag == _ACL_USER:
                if not self.trusts_user(number):
                    return _user_name(number)
            else:
                gid = number if tag == _ACL_GROUP else status.st_gid
                if gid not in self._groups and not _is_private_group(gid):
                    return _group_name(gid)
        return None

    def require_safe_step(self, step: Path, path: Path) -> None:
        """Refuse a parent folder or a symlink through which a stranger could replace `path`."""
        status = step.lstat()
        is_link = stat.S_ISLNK(status.st_mode)
        if not is_link and _is_open_to_all(status) and not self._is_on_open_volume(step):
            cause = f"{path} is not trusted, since every user can replace what is in {step}."
            raise UntrustedPath(cause, f"Move it, or run `chmod +t {shlex.quote(str(step))}`.")
        # In a folder such as /tmp, a stranger may have created this name before the user did.
        is_in_public = step.parent.stat().st_mode & stat.S_IWOTH
        is_teams = not is_link and status.st_gid in _own_groups()
        is_the_path = is_link and step.name == path.name
        if (is_in_public or is_the_path) and not is_teams and not self.trusts_user(status.st_uid):
            cause = f"{path} is not trusted, since {step} belongs to {_user_name(status.st_uid)}."
            raise UntrustedPath(cause, "Use a place of your own.")

    def _is_on_open_volume(self, real: Path) -> bool:
        return self._open_volume is not None and real.is_relative_to(self._open_volume)


def _way_to(path: Path) -> Iterator[Path]:
    """Yield each folder and symlink that the kernel goes through to resolve `path`."""
    for part in reversed([path, *path.parents]):
        step = part.parent.resolve() / part.name
        # A link in /proc may point to a pipe, which has no name.
        if part.name != ".." and os.path.lexists(step):
            yield step
            if step.is_symlink():
                yield from _way_to(step.parent / step.readlink())


def _is_open_to_all(status: os.stat_result) -> bool:
    """Return whether anybody can replace a folder's files. The sticky bit of /tmp prevents that."""
    mode = status.st_mode
    return stat.S_ISDIR(mode) and bool(mode & stat.S_IWOTH) and not mode & stat.S_ISVTX


def _container_volume(real: Path) -> Path | None:
    """In a container, return the mounted volume that holds the path. Otherwise return None."""
    markers = (Path("/.dockerenv"), Path("/run/.containerenv"))
    if "KUBERNETES_SERVICE_HOST" not in os.environ and not any(map(Path.exists, markers)):
        return None
    mounts = {Path(mount.mountpoint) for mount in psutil.disk_partitions(all=True)}
    return next((place for place in [real, *real.parents][:-1] if place in mounts), None)


def _acl_writers(real: Path) -> list[tuple[int, int]]:
    """Return the tag and id of each user and group that may write, apart from the owner."""
    try:
        entries = _ACL_ENTRY.iter_unpack(os.getxattr(real, "system.posix_acl_access")[4:])
    except OSError:
        return [(_ACL_OWNING_GROUP, 0)]
    tags = (_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP)
    return [(tag, number) for tag, allowed, number in entries if tag in tags and allowed & os.W_OK]


def _is_private_group(gid: int) -> bool:
    """Return whether this user is the group's only member, as when each user has a group.

    LDAP does not list the members of a primary group, so an empty list proves nothing. The group
    must also be named after the user.
    """
    try:
        group = grp.getgrgid(gid)
    except KeyError:
        # The group is not in /etc/group, which is usual in a container, so it lists no other user.
        return gid in _own_groups()
    names = {"root", _user_name(os.geteuid())}
    return group.gr_name in names and names.issuperset(group.gr_mem)


def _own_groups() -> set[int]:
    return {os.getegid(), *os.getgroups()}


def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return f"the group {grp.getgrgid(gid).gr_name}"
    return f"the group {gid}"
