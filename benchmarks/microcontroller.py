"""Instructions, flash and RAM of .tflite models on an emulated Cortex-M. QEMU counts instructions, and not cycles.

python -m benchmarks.microcontroller [--target cortex-m4|portable] [--core m4|m3|m0] MODEL.tflite...
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import basalt_compile as bc
from benchmarks import tables

BOARD = Path(__file__).parents[1] / "examples" / "cortex_m4"
CORES = {
    "m4": ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
    "m3": ["-mcpu=cortex-m3"],
    "m0": ["-mcpu=cortex-m0"],
}
INSTRUCTIONS_PER_TICK = 40  # the timer has 25 MHz, and with -icount shift=0 an instruction takes a nanosecond
EMPTY_CALL = "#define SET_UP 0\n#define CALL 0\n#define OUTPUT_BYTES 1\n#define OUTPUT ((uint8_t *)top)\n"


class Cost(NamedTuple):
    instructions: int
    flash: int
    ram: int  # with the inputs, the outputs and the deepest stack


# MLPerf Tiny's models in CMSIS-NN at 99f736a6, called with no interpreter, and measured in the same way on a Cortex-M4.
CMSIS_NN = {
    "ad01_int8": Cost(580_080, 276_472, 2_068),
    "kws_ref_model": Cost(7_697_800, 51_560, 19_164),
    "pretrainedResnet_quant": Cost(29_861_560, 101_248, 51_676),
    "vww_96_int8": Cost(24_092_880, 267_440, 68_652),
}


def reference(path):
    """Seeded inputs, and what LiteRT's reference kernels make of them."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    rng, inputs = np.random.default_rng(0), []
    for each in interpreter.get_input_details():
        whole = np.issubdtype(each["dtype"], np.integer)
        values = rng.integers(0, 256, each["shape"]) if whole else rng.standard_normal(each["shape"])
        inputs.append(values.astype(each["dtype"]))
        interpreter.set_tensor(each["index"], inputs[-1])
    interpreter.invoke()
    return inputs, [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def call_header(inputs, outputs):
    """The outputs lie in one buffer. The inputs are initialised data, which QEMU loads straight into RAM."""
    starts = np.cumsum([0, *(-(-x.nbytes // 8) * 8 for x in outputs)])
    buffers = [f"uint8_t input{at}[] = {{{', '.join(map(str, x.tobytes()))}}}" for at, x in enumerate(inputs)]
    buffers += [f"uint8_t {name}[MODEL_{name.upper()}_BYTES]" for name in ("state", "workspace")]
    arrays = [*(f"input{at}" for at in range(len(inputs))), *(f"(OUTPUT + {start})" for start in starts[:-1])]
    lines = [
        '#include "model.h"',
        f"#define OUTPUT_BYTES {starts[-1]}",
        *(f"__attribute__((aligned(8))) {buffer};" for buffer in [*buffers, "uint8_t OUTPUT[OUTPUT_BYTES]"]),
        "#define SET_UP (MODEL_STATE_BYTES && model_state_init(model_weights, state))",
        f"#define CALL model_run(model_weights, state, workspace, {', '.join(f'(void *){x}' for x in arrays)})",
    ]
    return "\n".join(lines) + "\n", starts


def built(folder, core, header, *sources):
    """The bytes of code and constants, and those of data, in the program that this builds."""
    (folder / "call.h").write_text(header)
    flags = ["-O2", "-mthumb", *CORES[core], "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "-I."]
    board = ["--specs=rdimon.specs", "-T", BOARD / "board.ld", BOARD / "start.c", Path(__file__).with_suffix(".c")]
    subprocess.run(["arm-none-eabi-gcc", *flags, *board, *sources, "-lm", "-o", "program"], cwd=folder, check=True)
    text, data, bss = map(
        int, subprocess.check_output(["arm-none-eabi-size", folder / "program"]).splitlines()[1].split()[:3]
    )
    return np.array([text, data + bss])


def on_board(folder, inputs, like, core="m4"):
    """What a call of the export `model` costs, how much of that is stack, and its outputs, which are `like` these."""
    header, starts = call_header(inputs, like)
    empty = built(folder, core, EMPTY_CALL)
    flash, data = built(folder, core, header, "model.c") - empty
    emulator = ["qemu-system-arm", "-M", "mps2-an386", "-icount", "shift=0", "-nodefaults", "-display", "none"]
    done = subprocess.run([*emulator, "-semihosting", "-kernel", folder / "program"], capture_output=True, check=True)
    ticks, stack, printed = done.stdout.decode().split()
    memory = bytes.fromhex(printed)
    outputs = [np.ndarray(x.shape, x.dtype, memory, start) for x, start in zip(like, starts, strict=False)]
    return Cost(int(ticks) * INSTRUCTIONS_PER_TICK, int(flash), int(data) + int(stack)), int(stack), outputs


def measure(path, folder, target, core):
    """What a model costs, its stack, and the largest difference between its outputs and LiteRT's."""
    inputs, expected = reference(path)
    pairs = (
        zip(x.shape, given.shape, strict=True) for x, given in zip(bc.from_tflite(path).inputs, inputs, strict=True)
    )
    dims = {str(size): length for pair in pairs for size, length in pair if not isinstance(size, int)}
    bc.compile(bc.from_tflite(path, dims=dims)).export(folder, name="model", target=target)
    cost, stack, outputs = on_board(folder, inputs, expected, core)
    return cost, stack, max(np.abs(a - b.astype(float)).max() for a, b in zip(outputs, expected, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="cortex-m4", choices=["cortex-m4", "portable"])
    parser.add_argument("--core", default="m4", choices=CORES)
    arguments, gains = parser.parse_args(), []
    tables.header("model", "instructions", "flash", "RAM", "of which stack", "largest difference from LiteRT")
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            cost, stack, error = measure(path, Path(folder), arguments.target, arguments.core)
        cells = [f"{figure:,}" for figure in cost]
        if peer := arguments.core == "m4" and CMSIS_NN.get(path.stem):
            cells = [f"{cell} (CMSIS-NN {theirs:,})" for cell, theirs in zip(cells, peer, strict=True)]
            gains.append(peer.instructions / cost.instructions)
        tables.row(path.stem, *cells, f"{stack:,}", f"{error:.3g}")
    if gains:
        print(f"\nCMSIS-NN takes {statistics.geometric_mean(gains):.2f} times the instructions, as a geometric mean.")


if __name__ == "__main__":
    main()
