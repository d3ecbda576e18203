"""The disk cache and the C compiler, in the environments that users have."""

import os
import pwd
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

import basalt_compile as bc
from basalt_compile.folders import cache_folder, templates_folder
from basalt_compile.native import cache
from tests.support import ROOT, needs_program, run_python

SCRIPT = "import basalt_compile as bc; x = bc.input('x', ()); print(bc.compile([x], x + 1)(3))"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    bc.parameter(0.0)  # loads the runtime from the usual cache
    monkeypatch.setenv("BASALT_CACHE_DIR", str(tmp_path / "my café"))
    return tmp_path / "my café"


def compiled():
    x = bc.input("x", ())
    f = bc.compile([x], x + 1)
    assert f(3) == 4
    return f


def wrapper(path, commands):
    """A compiler that runs some shell commands in place of linking."""
    path.write_text(f'#!/bin/sh\ncase "$*" in *-shared*) {commands};; *) exec cc "$@";; esac\n')
    path.chmod(0o755)
    return path


def test_a_second_compile_finds_the_first(folder):
    library = compiled().source_path.with_name(cache.LIBRARY)
    before = library.stat()
    assert compiled().source_path.read_text() == compiled().source
    assert (library.stat().st_ino, library.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert set(folder.iterdir()) - {templates_folder()} == {library.parent}


def test_templates_are_compiled_once_and_again_if_damaged(folder):
    assert run_python("-c", SCRIPT) == "4.0\n"
    assert run_python("-c", f"import jinja2; del jinja2.Environment.compile; {SCRIPT}") == "4.0\n"
    for path in templates_folder().iterdir():
        path.write_bytes(path.read_bytes().replace(b"isize", b"wrong"))
    assert run_python("-c", SCRIPT) == "4.0\n"
    assert folder.stat().st_mode & 0o077 == 0


def test_the_source_is_the_same_in_every_process():
    script = """
import hashlib, basalt_compile as bc
x, y = bc.input("x", ("batch", "seq", 8)), bc.input("y", ("batch", "seq"), "int64")
net = bc.nn.Sequential(bc.nn.Linear(8, 8), bc.nn.GELU(), bc.nn.Linear(8, 3))
loss = bc.cross_entropy(net(bc.attention(x, x, x)), y)
print(hashlib.md5(bc.compile([x, y], loss, optimizer=bc.optim.Adam(net.parameters(), 0.1)).source.encode()).hexdigest())
"""
    assert len({run_python("-c", script, PYTHONHASHSEED=seed) for seed in range(3)}) == 1


def test_eight_processes_on_an_empty_cache_and_one_killed(tmp_path):
    # The first is killed by its own compiler, with half a library written.
    killer = wrapper(
        tmp_path / "compiler", 'if [ -n "$DIE" ]; then echo half > library.so; kill -9 $PPID; else exec cc "$@"; fi'
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CC": shlex.quote(str(killer))}
    processes = [
        subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment | {"DIE": die}, stdout=subprocess.PIPE)
        for die in ["yes"] + [""] * 7
    ]
    assert [process.communicate(timeout=600)[0] for process in processes[1:]] == [b"4.0\n"] * 7
    processes[0].communicate(timeout=600)


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:3000]), Path.unlink])
def test_a_damaged_library_is_rebuilt(damage):
    source = "int answer(void) { return 42; }"
    library = cache.build(source) / cache.LIBRARY
    whole = library.read_bytes()
    damage(library)
    assert (cache.build(source) / cache.LIBRARY).read_bytes() == whole


def test_compilers_and_cpus_have_separate_entries(tmp_path, monkeypatch):
    """One name for the compiler, with other predefined macros, is what two machines sharing a folder look like."""
    paths = set()
    for machine in ("first", "second"):
        (tmp_path / machine).mkdir()
        compiler = tmp_path / machine / "compiler"
        compiler.write_text(f'#!/bin/sh\nexec cc -D__{machine}_cpu__ "$@"\n')
        compiler.chmod(0o755)
        monkeypatch.setenv("PATH", f"{compiler.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("CC", "compiler")
        paths.add(compiled().source_path)
    monkeypatch.setenv("CFLAGS", "-O1")
    assert len(paths | {compiled().source_path}) == 3


def test_pruning_removes_the_least_recently_used_and_nothing_else(folder):
    old, new = (cache.build(f"int value = {number};") for number in range(2))
    abandoned, building, other = (
        folder / name for name in ("a" * 40 + ".x.building", "b" * 40 + ".x.building", "mine")
    )
    for path in (abandoned, building, other):
        path.mkdir()
    for path in (old, abandoned, other):
        os.utime(path, (0, time.time() - 10**6))
    cache.prune(max(entry.bytes for entry in cache.entries()))
    assert set(folder.iterdir()) == {new, building, other}


def test_a_cache_that_cannot_be_written_is_named(folder):
    folder.write_text("a file, where a folder should be")
    with pytest.raises(bc.CompileError, match=r"my café.*BASALT_CACHE_DIR"):
        compiled()


def test_a_library_that_cannot_be_loaded_names_the_cache(tmp_path, monkeypatch):
    """The loader's refusal is all that Basalt sees of a noexec mount."""
    monkeypatch.setenv("CC", shlex.quote(str(wrapper(tmp_path / "compiler", "echo text > library.so"))))
    with pytest.raises(bc.CompileError, match=r"my café.*BASALT_CACHE_DIR"):
        compiled()


def test_no_home(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "BASALT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert cache_folder().is_relative_to(pwd.getpwuid(os.getuid()).pw_dir)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # as for a container's arbitrary user
    with pytest.raises(bc.CompileError, match="BASALT_CACHE_DIR"):
        compiled()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("CC", "no-such-compiler", "'no-such-compiler'.* set CC"),
        ("PATH", "", "install gcc or clang"),
        ("CC", "false", "check CC and CFLAGS"),
        ("CC", "cc 'unclosed", "quoted"),
        ("CFLAGS", "--no-such-flag", "check CC and CFLAGS"),
        ("CFLAGS", "-ffast-math", "remove that flag"),
        ("CFLAGS", "-funsafe-math-optimizations", "remove that flag"),
    ],
)
def test_a_bad_setting_is_named(name, value, words, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(bc.CompileError, match=words):
        compiled()


def test_a_compiler_at_a_relative_path(tmp_path, monkeypatch):
    wrapper(tmp_path / "relative", 'exec cc "$@"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "./relative")
    assert compiled()(1) == 2


def test_ccache(tmp_path, monkeypatch):
    needs_program("ccache")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    monkeypatch.setenv("CC", "ccache gcc")
    assert compiled()(1) == 2
