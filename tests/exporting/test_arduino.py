"""Libraries for Arduino and PlatformIO, built as the IDE builds them, over a stand-in for its core."""

import json
import re

import numpy as np
import pytest

import basalt_compile as bc
from tests.exporting import models
from tests.exporting.building import succeed
from tests.support import needs_program

CORE = """
#include <math.h>
#include <iostream>
#define constrain(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))
struct {
    void begin(long) {}
    template <class T> void print(T x, int = 0) { std::cout << x; }
    template <class T> void println(T x) { std::cout << x << "\\n"; }
    void println() { std::cout << "\\n"; }
} Serial;
unsigned long micros() { return 0; }
void delay(unsigned long) {}
void setup(), loop();
int main() { setup(), loop(); }
"""


def printed_by_sketch(library, name, *flags):
    (library.parent / "Arduino.h").write_text(CORE)
    succeed("cc", "-std=gnu11", "-Wall", "-Werror", *flags, "-c", library / "src" / f"{name}.c", cwd=library.parent)
    sketch = ["-include", "Arduino.h", "-x", "c++", library / "examples" / "Run" / "Run.ino", "-x", "none"]
    succeed(needs_program("c++"), "-Wall", "-Werror", f"-I{library}/src", *sketch, f"{name}.o", cwd=library.parent)
    return succeed(library.parent / "a.out", cwd=library.parent)


def test_the_sketch_runs_whatever_the_boards_flags(tmp_path):
    x, calls = bc.input("x", ("batch", 3)), bc.state(np.float32(1.5), "calls")
    function = bc.compile([x], {"y": bc.exp(x) * calls, "lost": bc.isnan(x / x)}, updates={calls: calls + 1})
    library = function.export(tmp_path / "net", name="net", max_dims={"batch": 2}, arduino=True)
    for flag in ("-Os", "-Ofast"):
        assert f"out_y:{' 1.5' * 6}\nout_lost:{' 1' * 6}\n" in printed_by_sketch(library, "net", flag)
    (command,) = re.findall(r"```sh\n(.*)\n", (library / "README.md").read_text())
    assert succeed("sh", "-c", command, cwd=library).endswith("net: passed\n")


def test_the_layout(tmp_path, monkeypatch):
    monkeypatch.setattr("basalt_compile.exporting.bundle.MAX_EMBEDDED_BYTES", 0)
    predict, _, _ = models.classifier()
    for _ in range(2):
        predict.export(tmp_path, name="net", max_dims={"batch": 1}, arduino=True)
    found = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    manifests = {"library.properties", "library.json", "README.md"}
    assert found == {*manifests, "src/net.h", "src/net.c", "examples/Run/Run.ino", "extras/net_test.c"}
    assert "const uint64_t net_weights[" in (tmp_path / "src" / "net.c").read_text()
    fields = dict(line.split("=") for line in (tmp_path / "library.properties").read_text().splitlines()[1:])
    assert fields.keys() >= {"name", "version", "author", "maintainer", "sentence", "paragraph", "url"}
    assert json.loads((tmp_path / "library.json").read_text())["name"] == fields["name"] == "net"

    with pytest.raises(bc.ParameterError, match="of the export 'net'"):
        predict.export(tmp_path, name="other", max_dims={"batch": 1}, arduino=True)
    with (tmp_path / "examples" / "Run" / "Run.ino").open("a") as sketch:
        sketch.write("// mine\n")
    with pytest.raises(bc.ParameterError, match=r"Run\.ino, which has been edited"):
        predict.export(tmp_path, name="net", max_dims={"batch": 1}, arduino=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"threads": 2}, "one thread"), ({"target": "avx2"}, "portable or"), ({"name": "Arduino"}, "own header")],
)
def test_what_a_board_cannot_build_is_refused(tmp_path, options, message):
    x = bc.input("x", (2,))
    with pytest.raises(bc.ParameterError, match=message):
        bc.compile([x], -x).export(tmp_path, **{"name": "net", "arduino": True} | options)
