"""Kernels are kept on disk, and an entry in any doubt is compiled again."""

import errno
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support.isolation import ROOT, run_python

from flashpool import _cpu
from flashpool._jit import compiler, disk_cache
from flashpool._jit.instruction_sets import sets_of_host

needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compiles(number=7, isa=None):
    """Loads and runs a kernel that returns `number`, and says whether LLVM had to compile it."""
    text = f"define i64 @entry(ptr %record) {{ ret i64 {number} }}"
    with mock.patch.object(compiler, "_optimised", wraps=compiler._optimised) as optimised:
        code = compiler.Code(text, isa or sets_of_host()[-1])
    assert code.entry(b"") == number
    return optimised.called


@pytest.mark.slow
def test_a_later_process_compiles_nothing(directory):
    script = """
import sys, torch, flashpool
from flashpool._jit import compiler
if sys.argv[1] == "later":
    compiler._optimised = None
input = torch.randn(2, 8, 40, 40, requires_grad=True)
results = [module.max_pool2d(input, 2) for module in (flashpool, torch.nn.functional)]
torch.testing.assert_close(*[(values, torch.autograd.grad(values.sum(), input)) for values in results])
"""
    for turn in ("first", "later"):
        run_python("-c", script, turn, FLASHPOOL_BACKEND="cpu")
        assert len(list(directory.iterdir())) == 2


def test_the_key_covers_the_text_the_processor_and_llvm(monkeypatch):
    isa = sets_of_host()[-1]
    assert [compiles(1), compiles(2), compiles(1), compiles(2)] == [True, True, False, False]
    assert compiles(1, isa._replace(features="+crc" if isa.is_arm else "+popcnt"))
    assert compiles(1, isa._replace(cpu="cortex-a53" if isa.is_arm else "nocona"))
    monkeypatch.setattr(compiler.llvm, "llvm_version_info", (99, 0, 0))
    assert compiles(1)


@pytest.mark.slow
def test_the_key_covers_the_compilers_own_code_but_not_its_place(directory, tmp_path):
    script = "import torch, flashpool; flashpool.max_pool2d(torch.ones(2, 8, 40, 40), 2)"
    shutil.copytree(ROOT / "src", tmp_path / "src")
    edited, counts = tmp_path / "src/flashpool/_jit/compiler.py", []
    for source, level in (ROOT / "src", 1), (tmp_path / "src", 1), (tmp_path / "src", 2):
        edited.write_text(edited.read_text().replace("speed_level=1", f"speed_level={level}"))
        run_python("-B", "-c", script, PYTHONPATH=str(source), FLASHPOOL_BACKEND="cpu")
        counts.append(len(list(directory.iterdir())))
    assert counts == [1, 1, 2]


def test_a_compiler_without_its_source_keeps_nothing(directory, monkeypatch):
    with mock.patch("pkgutil.get_data", side_effect=FileNotFoundError):
        monkeypatch.setattr(compiler, "_SOURCE", compiler._own_source())
    assert compiles() and compiles() and not directory.exists()


@needs_modes
@pytest.mark.parametrize(
    ("umask", "modes"),
    [(0o022, (0o755, 0o644)), (0o000, (0o755, 0o644)), (0o027, (0o750, 0o640)), (0o077, (0o700, 0o600))],
)
def test_the_umask_says_who_else_may_read_and_nobody_else_may_write(directory, umask, modes):
    usual = os.umask(umask)
    try:
        assert [compiles(), compiles()] == [True, False]
    finally:
        os.umask(usual)
    assert tuple(stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())) == modes


def make_vast(path):
    path.touch(0o600)
    os.truncate(path, 2**36)


IMPOSTORS = {
    "pipe": lambda path: os.mkfifo(path, 0o600),
    "directory": lambda path: path.mkdir(0o700),
    "link to a pipe": lambda path: (os.mkfifo(path.with_name("pipe"), 0o600), path.symlink_to("pipe")),
    "link to itself": lambda path: path.symlink_to(path.name),
    "vast": make_vast,
}


@needs_modes
@pytest.mark.parametrize("impostor", IMPOSTORS)
def test_what_is_no_file_of_a_kernels_size_is_skipped(directory, impostor):
    compiles(1)
    (entry,) = directory.iterdir()
    compiles(2)
    entry.unlink()
    IMPOSTORS[impostor](entry)
    assert [compiles(3), compiles(3), compiles(2)] == [True, False, False]
    assert [compiles(1), compiles(1)] == [True, impostor == "directory"]


@needs_modes
@pytest.mark.parametrize("setting", ["", "~/kernels"])
def test_a_user_without_a_home_runs_uncached(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHPOOL_CACHE", setting)
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    with mock.patch("pwd.getpwuid", side_effect=KeyError):
        assert compiles() and compiles()
        assert "no home directory" in disk_cache.describe()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:20],
        lambda entry: entry[:-1],
        lambda entry: entry + b"\0",
        lambda entry: entry[:100] + bytes([entry[100] ^ 1]) + entry[101:],
    ],
    ids=["empty", "short", "last byte missing", "longer", "one bit"],
)
def test_a_damaged_entry_is_replaced(directory, damage):
    compiles()
    (entry,) = directory.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_one_kernel_does_not_pass_for_another(directory):
    compiles(1), compiles(2)
    first, second = directory.iterdir()
    second.write_bytes(first.read_bytes())
    assert compiles(1) + compiles(2) == 1


@needs_modes
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_directory_that_others_can_write_to_is_not_used(directory, mode):
    compiles(1)
    directory.chmod(mode)
    assert compiles(1) and compiles(2)
    assert len(list(directory.iterdir())) == 1
    assert "other users" in disk_cache.describe()


@needs_modes
def test_an_entry_that_others_can_write_to_is_replaced(directory):
    compiles()
    (entry,) = directory.iterdir()
    entry.chmod(0o666)
    assert [compiles(), compiles()] == [True, False]


@needs_modes
def test_another_users_directory_is_not_used(directory, monkeypatch):
    compiles()
    if os.geteuid() == 0:
        os.chown(directory, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert compiles()


def test_the_entries_used_longest_ago_make_room(directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3 * (1000 + disk_cache.CHECKSUM_BYTES))

    def is_made(key):
        make = mock.Mock(return_value=bytes(1000))
        disk_cache.fetch(key, make)
        for entry in directory.iterdir():  # An hour passes.
            os.utime(entry, (0, entry.stat().st_mtime - 3600))
        return make.called

    directory.mkdir(0o700)
    (directory / "notes.txt").write_bytes(bytes(10_000))
    assert "".join(key for key in "abcadacdb" if is_made(key)) == "abcdb"
    assert len(list(directory.iterdir())) == 4 and (directory / "notes.txt").exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
@pytest.mark.parametrize("step", ["os.open", "os.replace", "os.utime"])
def test_a_full_or_read_only_disk_costs_only_the_compile(directory, step, code):
    compiles(1)
    real_open = os.open

    def refuse_writing(*arguments):
        if step == "os.open" and not arguments[1] & os.O_CREAT:
            return real_open(*arguments)
        raise OSError(code, os.strerror(code))

    with mock.patch(step, refuse_writing):
        assert not compiles(1) and compiles(2)
    assert len(list(directory.iterdir())) == (2 if step == "os.utime" else 1)


def test_a_directory_that_cannot_be_made_costs_only_the_compile(directory):
    directory.write_text("a file")
    assert compiles() and compiles()
    assert disk_cache.describe().startswith("not used")


def test_racing_writers_and_readers_see_only_whole_entries(directory, monkeypatch):
    """Nothing here takes a lock, so threads race as processes do."""
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 250_000)

    def fetch(number):
        code = bytes([number % 3]) * 100_000
        return disk_cache.fetch(str(number % 3), lambda: code) == code

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(fetch, range(400)))
    for entry in directory.iterdir():
        assert len(disk_cache._read(entry)) == 100_000


def test_off_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHPOOL_CACHE", "off")
    assert compiles() and compiles()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore XDG_CACHE_HOME")
def test_the_default_is_the_users_cache_directory_and_info_shows_it(tmp_path, monkeypatch):
    monkeypatch.delenv("FLASHPOOL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiles(1), compiles(2)
    shown = _cpu.describe()["kernel cache"]
    assert shown == f"{tmp_path / 'flashpool'} (2 kernels, 0.0 of 32 MB)"
