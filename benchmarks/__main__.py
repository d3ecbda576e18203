"""Run the benchmarks, one at a time, and write their tables and the chart into docs/.

In docs/benchmarks.md, `<!-- section: arguments -->` opens the table that `python -m benchmarks.<arguments>` prints.
Name sections to run only those.
"""

import compileall
import importlib.metadata
import platform
import re
import subprocess
import sys
from pathlib import Path

from basalt_compile.native.cpus import usable_cpus
from basalt_compile.native.toolchain import run_compiler, toolchain

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
PEERS = ("torch", "jax", "onnxruntime", "openvino", "scikit-learn")


def software():
    compiler = run_compiler([*toolchain().command, "--version"]).splitlines()[0]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PEERS)
    return f"Measured with {compiler} and Python {platform.python_version()}, against {versions}.\n"


def hardware():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"On {usable_cpus()} cores of {cpu[1] if cpu else platform.machine()} ({toolchain().native_target.name}).\n"


def output_of(arguments):
    module, *options = arguments.split()
    command, lines = [sys.executable, "-m", f"benchmarks.{module}", *options], []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(f"benchmarks.{module} failed")
    return "".join(lines)


def write(section, text):
    page = PAGE.read_text(encoding="utf-8")
    between = rf"(<!-- {section}\b[^>]*-->\n).*?(<!-- end -->)"
    PAGE.write_text(
        re.sub(between, lambda found: f"{found[1]}\n{text}\n{found[2]}", page, flags=re.S), encoding="utf-8"
    )


def main():
    sections = dict(re.findall(r"<!-- (\w+): (.*) -->", PAGE.read_text(encoding="utf-8")))
    if unknown := set(sys.argv[1:]) - set(sections):
        sys.exit(f"there is no section {unknown.pop()!r}: choose from {', '.join(sections)}")
    compileall.compile_dir(ROOT / "basalt_compile", quiet=1)  # as pip has done for the peers
    write("software", software())
    for section in sys.argv[1:] or sections:
        write(section, f"{output_of(sections[section])}\n{hardware()}")


if __name__ == "__main__":
    main()
