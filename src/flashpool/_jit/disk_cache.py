"""Compiled kernels on disk, so that a later process need not compile them.

An entry is a file named by the hash of its key. It holds a checksum and then machine code, which will be run,
so an entry in any doubt is a miss. So is any failure of the disk: it costs a compile and nothing else.
"""

import hashlib
import os
import stat
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 32 * 2**20
"""Room for a few thousand kernels. Beyond it, those that were used longest ago are deleted."""
MOST_BYTES_OF_ENTRY = 8 * 2**20
"""Far more than any kernel. A larger file is none of ours, and is not read into memory."""
SCANS_PER_FILL = 32
"""Listing a full cache costs as much as a small compile, so a process does it just so often to fill one."""
SUFFIX = ".flashpool-kernel"
"""Only files with this ending are ever deleted, since the user may name a directory that holds others."""
CHECKSUM_BYTES = hashlib.sha256().digest_size
DIRECTORY_MODE, ENTRY_MODE = 0o755, 0o644
"""The umask says who else may read, as the user of a container image must. Nobody else may ever write."""


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """What is stored under a key, or else what `make` returns, which is then stored."""
    try:
        entry = _directory() / (hashlib.sha256(key.encode()).hexdigest() + SUFFIX)
    except OSError:
        return make()
    with suppress(OSError):
        return _read(entry)
    code = make()
    with suppress(OSError):
        _make_room(entry.parent, CHECKSUM_BYTES + len(code))
        _write(entry, code)
    return code


def describe() -> str:
    try:
        directory = _directory()
        sizes = [status.st_size for status in _entries(directory).values()]
    except OSError as error:
        return f"not used: {error}"
    return f"{directory} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of {MOST_BYTES / 2**20:.0f} MB)"


def _directory() -> Path:
    """The cache's directory, which is made if need be. An `OSError` says why there is none."""
    setting = os.environ.get("FLASHPOOL_CACHE")
    if setting == "off":
        raise OSError("FLASHPOOL_CACHE is off")
    try:
        place = os.path.expanduser(setting or platformdirs.user_cache_dir("flashpool", appauthor=False))
    except RuntimeError as error:
        raise OSError(f"there is no home directory: {error}") from error
    if place.startswith("~"):
        raise OSError(f"there is no home directory for {place}")
    directory = Path(os.path.realpath(place))
    directory.mkdir(mode=DIRECTORY_MODE, parents=True, exist_ok=True)
    _check_private(directory, directory.stat())
    return directory


def _check_private(path: Path, status: os.stat_result) -> None:
    if sys.platform == "win32":
        # Windows has access lists in place of modes, and keeps other users out of a user's profile.
        private = path.is_relative_to(os.path.realpath(os.path.expanduser("~")))
    else:
        private = status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if not private:
        raise PermissionError(f"other users may be able to write to {path}")


def _checksum(entry: Path, code: bytes) -> bytes:
    """It covers the name, so that one kernel cannot pass for another."""
    return hashlib.sha256(entry.name.encode() + code).digest()


def _could_be_entry(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size <= MOST_BYTES_OF_ENTRY


def _open(path: str, flags: int) -> int:
    """Opening a pipe would otherwise wait for a writer, and a link may lead to a device."""
    if sys.platform != "win32":
        flags |= os.O_NONBLOCK | os.O_NOFOLLOW
    return os.open(path, flags, ENTRY_MODE)


def _read(entry: Path) -> bytes:
    with open(entry, "rb", opener=_open) as file:
        # The directory may have been swapped since it was checked, but an open file cannot be.
        status = os.fstat(file.fileno())
        _check_private(entry, status)
        if not _could_be_entry(status):
            raise OSError(f"{entry} is not a regular file of a kernel's size")
        checksum, code = file.read(CHECKSUM_BYTES), file.read(status.st_size)
    if checksum != _checksum(entry, code):
        raise OSError(f"{entry} is damaged")
    with suppress(OSError):
        os.utime(entry)
    return code


def _write(entry: Path, code: bytes) -> None:
    """A reader sees the whole entry or none. A draft that a killed process leaves ages out as entries do."""
    draft = entry.with_stem(uuid.uuid4().hex)
    try:
        with open(draft, "xb", opener=_open) as file:
            file.write(_checksum(entry, code) + code)
        os.replace(draft, entry)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def _entries(directory: Path) -> dict[str, os.stat_result]:
    found = {}
    for file in list(os.scandir(directory)):
        if file.name.endswith(SUFFIX):
            with suppress(FileNotFoundError):  # Another process has just deleted it.
                found[file.path] = file.stat(follow_symlinks=False)
    return {path: status for path, status in found.items() if _could_be_entry(status)}


_written_since_scan: dict[Path, int] = {}


def _make_room(directory: Path, needed: int) -> None:
    written = _written_since_scan.get(directory, MOST_BYTES) + needed
    _written_since_scan[directory] = written if written < MOST_BYTES // SCANS_PER_FILL else 0
    if _written_since_scan[directory]:
        return
    newest_first = sorted(_entries(directory).items(), key=lambda entry: -entry[1].st_mtime)
    for path, status in newest_first:
        needed += status.st_size
        if needed > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
