"""The disk cache: bytes under a key, shared by one user's processes.

An entry is a digest of its key and contents, followed by the contents. It is written under a temporary name
and renamed, so that readers need no lock. Whatever goes wrong with the disk is a miss.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hloom.options import cache_folder, uses_cache

MAX_BYTES = 1 << 30
MIN_CHARGE = 1 << 16
"""What the smallest entry counts for, which bounds the number of entries and so the time to trim them."""

_SEAL_BYTES = 32
_unchecked_bytes = MAX_BYTES
"""Written by this process since it last trimmed the folder. Its first write trims."""


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def load(key: str) -> bytes | None:
    if not uses_cache():
        return None
    with suppress(OSError), _folder() as folder, open(os.open(key, os.O_RDONLY, dir_fd=folder), "rb") as file:
        seal, contents = file.read(_SEAL_BYTES), file.read()
        if seal == _seal(key, contents):
            with suppress(OSError):
                os.utime(file.fileno())
            return contents
    return None


def store(key: str, contents: bytes) -> None:
    global _unchecked_bytes
    if len(contents) > MAX_BYTES // 4 or not uses_cache():
        return
    temporary = f"{key}.{os.urandom(8).hex()}.partial"
    with suppress(OSError), _folder() as folder:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(key, contents))
                file.write(contents)
            os.replace(temporary, key, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(temporary, dir_fd=folder)
            raise
        _unchecked_bytes += max(len(contents), MIN_CHARGE)
        if _unchecked_bytes > MAX_BYTES // 16:
            _unchecked_bytes = 0
            _trim(folder)


def _seal(key: str, contents: bytes) -> bytes:
    return bytes.fromhex(key_of(key, contents))


@contextmanager
def _folder() -> Iterator[int]:
    """The folder of entries, held open so that it cannot be swapped once it has been checked.

    Entries are code that will be run, so nobody else may be able to write them. They have a folder of their
    own because the one that the user names may be shared, or hold other files.
    """
    root, flags = cache_folder(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    entries = os.path.join(root, "entries")
    try:
        folder = os.open(entries, flags)
    except FileNotFoundError:
        os.makedirs(root, 0o700, exist_ok=True)
        os.makedirs(entries, 0o700, exist_ok=True)
        folder = os.open(entries, flags)
    try:
        status = os.fstat(folder)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"others can write to {root}")
        yield folder
    finally:
        os.close(folder)


def _trim(folder: int) -> None:
    """Drops the entries that were used longest ago, and with them what killed writers left behind."""
    entries = []
    for name in os.listdir(folder):
        if len(name.partition(".")[0]) == 2 * _SEAL_BYTES:
            with suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder)
                entries.append((status.st_mtime_ns, max(status.st_size, MIN_CHARGE), name))
    room = MAX_BYTES - MAX_BYTES // 16
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
