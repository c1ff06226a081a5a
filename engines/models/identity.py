"""Identifies a model or an adapter by its content, since a name or a path can get new weights.

Merging a LoRA changes only a few matrices, and no file's name or size, so every byte is hashed.
Each file's digest is remembered until the file's size, inode or times change.
"""

import asyncio
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from engines.errors import SetupError
from engines.models.files import ModelFiles
from engines.paths import cache_home
from engines.trust import make_private_folder

# Files are hashed in pieces of this size, in parallel. Another size would change every digest, so
# the KV tiers and the batch jobs, which record digests, would take the same weights for new ones.
PIECE_BYTES = 256 << 20
READ_BYTES = 4 << 20
THREADS = 8
# Some file systems round times to 2 s, so a file written more recently could change again without
# its times changing. The digest of such a file is not remembered.
SETTLED_SECONDS = 2
# Reproducible container images date every file to 1970 or so. A time before this one (2001) says
# nothing about the content, so such a file's digest is not remembered.
_EARLIEST_REAL_TIME = 1e9

_LOADED = re.compile(
    r".*\.(safetensors|bin|pt|pth|gguf|tensors|json|py|jinja|model|tiktoken)|(vocab|merges)\.txt"
    r"|.*\.model\.v\d+"
)
# A training run or an evaluation leaves these beside the weights, and no engine reads them.
_NOT_LOADED = re.compile(
    r"\.|train(ing|er)_|optimizer|scheduler|rng_state|.*(results|metrics|eval|report|log).*\.json"
)
_SHARD_NUMBER = re.compile(r"-\d+(?=-of-\d+\.)")
_GIT_HASH_LENGTH = 40


class Stamp(NamedTuple):
    """A file's identity from stat(). Any write changes it, as no program can set the ctime back."""

    path: str
    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, file: Path) -> "Stamp":
        real = file.resolve()
        status = real.stat()
        return cls(str(real), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class WeightsChanged(SetupError):
    """A file was written, added or removed while the weights were being read."""


_digests: dict[str, tuple[Stamp, str]] = {}
# One lock for each model folder. When replicas start together, only the first hashes the weights.
_locks: dict[Path, threading.Lock] = {}


def weights_digest(
    source: ModelFiles | Path | str,
    environment: Mapping[str, str] = os.environ,
    stop: threading.Event | None = None,
) -> str | None:
    """Identify a model or an adapter, given as its files, its path or its Hugging Face name.

    That is a snapshot's commit, or else a digest that any copy of the files shares. Return None if
    the files are not on this host, and raise SetupError if they can't be read. This blocks.
    """
    files = source if isinstance(source, ModelFiles) else ModelFiles.find(str(source), environment)
    if files is None:
        return None
    try:
        # The commit identifies a snapshot only if nobody has edited its files since the download.
        if files.commit and all(map(_is_as_downloaded, _loaded_files(files.folder).values())):
            return files.commit
        with _locks.setdefault(files.folder, threading.Lock()):
            before = stamps(files)
            digests = _digests_of(list(before.values()), stop or threading.Event())
        if stamps(files) != before:
            cause = f"{files.folder} changed while it was being read."
            raise WeightsChanged(cause, "Wait until it is written.")
    except OSError as error:
        cause = f"Can't read {error.filename or files.folder}: {error.strerror}."
        raise SetupError(cause, "Check the file.") from None
    content = [(name, digests[stamp]) for name, stamp in before.items()]
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


async def read_weights_digest(
    source: ModelFiles | Path | str, environment: Mapping[str, str] = os.environ
) -> str | None:
    """Run `weights_digest` in a thread. Cancelling this stops the reading, so Ctrl-C is prompt."""
    stop = threading.Event()
    try:
        return await asyncio.to_thread(weights_digest, source, environment, stop)
    finally:
        stop.set()


def stamps(files: ModelFiles) -> dict[str, Stamp]:
    """Return the stat() of each file that an engine may load, by name. This reads no content.

    If the result is the same before and after an engine's start, the engine has loaded the files as
    they are now.
    """
    return {name: Stamp.of(file) for name, file in _loaded_files(files.folder).items()}


def _loaded_files(path: Path) -> dict[str, Path]:
    if path.is_file():
        # A GGUF model is named by its only file, or by the first of its shards.
        whole = _SHARD_NUMBER.sub("", path.name)
        shards = (f for f in path.parent.iterdir() if _SHARD_NUMBER.sub("", f.name) == whole)
        return {str(number): shard for number, shard in enumerate(sorted(shards))}
    # An embedding model keeps its last layers in numbered folders, such as 2_Dense.
    found = sorted([*path.iterdir(), *path.glob("[0-9]*_*/*")])
    return {
        str(file.relative_to(path)): file
        for file in found
        if _LOADED.fullmatch(file.name) and not _NOT_LOADED.match(file.name) and file.is_file()
    }


def _is_as_downloaded(link: Path) -> bool:
    """Return whether a file in the Hugging Face cache is unchanged since its download.

    Each file of a snapshot is a link to a blob, whose name is its content's Git hash or SHA-256.
    """
    if not link.is_symlink():
        return False
    stamp, began_at = Stamp.of(link), time.time()
    is_from_git = len(name := Path(stamp.path).name) == _GIT_HASH_LENGTH
    # huggingface_hub creates the link after the blob. So a large blob that is no newer than its
    # link is unchanged, and need not be hashed.
    if not is_from_git and stamp.ctime_ns <= link.lstat().st_ctime_ns:
        return True
    noted = stamp._replace(path=f"{stamp.path}#{'git' if is_from_git else 'sha256'}")
    if not (digest := _recall(noted)):
        as_in_git = partial(hashlib.sha1, b"blob %d\0" % stamp.size_bytes, usedforsecurity=False)
        with link.open("rb") as blob:
            digest = hashlib.file_digest(blob, as_in_git if is_from_git else "sha256").hexdigest()
        _remember(noted, digest, began_at)
    return digest == name


def _digests_of(files: list[Stamp], stop: threading.Event) -> dict[Stamp, str]:
    began_at = time.time()
    digests = {stamp: digest for stamp in files if (digest := _recall(stamp))}
    threads = ThreadPoolExecutor(THREADS, "weights-digest")
    try:
        pieces = {
            stamp: [
                threads.submit(_digest_of_piece, stamp.path, start, stop)
                for start in range(0, stamp.size_bytes, PIECE_BYTES)
            ]
            for stamp in files
            if stamp not in digests
        }
        for stamp, futures in pieces.items():
            digests[stamp] = xxhash.xxh3_128_hexdigest(b"".join(one.result() for one in futures))
            _remember(stamp, digests[stamp], began_at)
    finally:
        threads.shutdown(cancel_futures=True)
    return digests


def _digest_of_piece(path: str, start: int, stop: threading.Event) -> bytes:
    digest = xxhash.xxh3_128()
    with Path(path).open("rb") as file:
        file.seek(start)
        for _ in range(PIECE_BYTES // READ_BYTES):
            if stop.is_set():
                raise CancelledError
            digest.update(file.read(READ_BYTES))
    return digest.digest()


def _recall(stamp: Stamp) -> str | None:
    if stamp.path not in _digests:
        with suppress(OSError, SetupError, ValueError, TypeError):
            # A path that is not UTF-8 is stored with lone surrogates, which msgspec would refuse.
            fields, digest = json.loads(_note_of(stamp).read_bytes())
            _digests[stamp.path] = Stamp(*fields), digest
    known, digest = _digests.get(stamp.path, (None, None))
    return digest if known == stamp else None


def _remember(stamp: Stamp, digest: str, read_at: float) -> None:
    if _EARLIEST_REAL_TIME < stamp.ctime_ns / 1e9 < read_at - SETTLED_SECONDS:
        _digests[stamp.path] = stamp, digest
        # If the digest can't be saved, the only cost is that the next start hashes the file again.
        with suppress(OSError, SetupError):
            _note_of(stamp).write_text(json.dumps([stamp, digest]))


def _note_of(stamp: Stamp) -> Path:
    folder = cache_home() / "digests-v1"
    make_private_folder(folder)
    return folder / xxhash.xxh3_128_hexdigest(os.fsencode(stamp.path))
