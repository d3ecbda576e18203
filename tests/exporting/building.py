"""Building and running exports."""

import runpy
import subprocess

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Wvla", "-Wdouble-promotion", "-Werror"]


def attempt(*command, cwd):
    arguments = list(map(str, command))
    return subprocess.run(arguments, cwd=cwd, input="", capture_output=True, text=True, timeout=600, check=False)


def succeed(*command, cwd):
    done = attempt(*command, cwd=cwd)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout + done.stderr


def build(folder, *flags, compiler="cc", program="self_test"):
    """Link all the C of a folder into a program."""
    succeed(compiler, *flags, *sorted(folder.glob("*.c")), "-lm", "-o", program, cwd=folder)
    return folder / program


def self_test(folder, *flags, compiler="cc", emulator=()):
    printed = succeed(*emulator, build(folder, *flags, compiler=compiler), cwd=folder)
    assert printed.endswith(": passed\n"), printed
    return printed


def run_main(folder, text, *sources, flags=()):
    """What a user's program prints."""
    (folder / "main.c").write_text(text)
    succeed("cc", "-O1", *STRICT, *flags, "main.c", *sources, "-lm", "-o", "main", cwd=folder)
    return succeed(folder / "main", cwd=folder)


def loaded(folder, name, *flags):
    """The export's Python class, with its library built."""
    succeed("cc", "-O1", *STRICT, *flags, "-shared", "-fPIC", f"{name}.c", "-lm", "-o", f"lib{name}.so", cwd=folder)
    return runpy.run_path(str(folder / f"{name}.py"))["Model"]
