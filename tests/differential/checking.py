"""Running many scripts in one compiled function, and shrinking one that fails."""

import re
import traceback

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.targets import TARGETS
from tests.differential.drawing import is_valid
from tests.differential.oracle import disagreement
from tests.differential.scripts import Build


def _faults_of_call(function, builds, scripts, call):
    arrays = {}
    for kind, leaf, data in (leaf for build in builds for leaf in build.leaves):
        if kind == "parameter":
            leaf.assign(data(call))
        arrays[leaf] = leaf.numpy() if kind == "state" else data(call)
    results = function(*(arrays[leaf] for leaf in function.graph.inputs))
    for number, (build, script) in enumerate(zip(builds, scripts, strict=True)):
        # The expected values come from the graph with plain sizes, so that the algebra of names is tested too.
        plain = Build(script, call=call)
        feeds = {own._node: arrays[leaf] for (_, own, _), (_, leaf, _) in zip(plain.leaves, build.leaves, strict=True)}
        got = [results[f"{number}.{index}"] for index in range(len(build.outputs))]
        got += [state.numpy() for state in build.updates]
        if fault := disagreement(got, [tensor._node for tensor in (*plain.outputs, *plain.updates.values())], feeds):
            yield script, f"in call {call}, {fault}"


def faults(scripts, target, skipped=(), threads=1):
    """What is wrong, by script. Each is called twice, with other data, sizes and parameters. A target may be a name."""
    try:
        builds = [Build(script, prefix=f"g{number}") for number, script in enumerate(scripts)]
        inputs = [leaf for build in builds for kind, leaf, _ in build.leaves if kind == "feed"]
        outputs = {f"{n}.{index}": y for n, build in enumerate(builds) for index, y in enumerate(build.outputs)}
        updates = {state: value for build in builds for state, value in build.updates.items()}
        with program.using(target=TARGETS.get(target, target), skipped=frozenset(skipped)):
            function = bc.compile(inputs, outputs, updates=updates, threads=threads)
        return dict([fault for call in (0, 1) for fault in _faults_of_call(function, builds, scripts, call)])
    except Exception:
        halves = [scripts[: len(scripts) // 2], scripts[len(scripts) // 2 :]] if len(scripts) > 1 else []
        found = {script: fault for half in halves for script, fault in faults(half, target, skipped, threads).items()}
        return found or {"\n\n".join(scripts): traceback.format_exc(-4, chain=False)}


def _without_unused(lines):
    kept = []
    for line in reversed(lines):
        name, assigned, _ = line.partition(" = ")
        if not assigned or any(re.search(rf"\b{name}\b", later) for later in kept):
            kept.append(line)
    return "\n".join(reversed(kept))


def _simpler(script):
    """Scripts with one result fewer, with an earlier tensor as a result, or with a tensor fed instead of computed."""
    lines, tensors = script.splitlines(), Build(script).names
    for index, line in reversed(list(enumerate(lines))):
        name, assigned, expression = line.partition(" = ")
        if not assigned:
            earlier = [other.partition(" = ")[0] for other in lines if re.match(r"t\d+ = .*\bt\d", other)]
            changes = ["", *(f"{line.partition('(')[0]}({other})" for other in earlier if "," not in line)]
        else:
            computed = re.search(r"\bt\d", expression) and "selected" not in str(tensors[name].shape)
            changes = [f'{name} = feed(1, {tensors[name].shape}, "{tensors[name].dtype}")'] if computed else []
        for change in changes:
            yield _without_unused([*lines[:index], *filter(None, [change]), *lines[index + 1 :]])


def shrunk(script, fault, **options):
    """A smaller script that fails too, and its fault."""
    while "\n\n" not in script:
        size = len(re.findall(r"\bt\d", script))
        smaller = [each for each in dict.fromkeys(_simpler(script)) if len(re.findall(r"\bt\d", each)) < size]
        found = smaller and faults(list(filter(is_valid, smaller)), **options)
        if not found:
            break
        script, fault = min(found.items(), key=lambda item: len(item[0]))
    return script, fault
