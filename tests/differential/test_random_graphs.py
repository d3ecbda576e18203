"""Random graphs against their references.

BASALT_RANDOM_GRAPHS=5000 is the long mode, and BASALT_RANDOM_SEED=1000 gives other graphs.
"""

import functools
import os
import random

import pytest

from basalt_compile import passes
from basalt_compile.targets import ALL_TARGETS, TARGETS
from tests.differential.checking import faults, shrunk
from tests.differential.drawing import draw_scripts, large_products
from tests.differential.networks import draw_networks, eager_to_chain
from tests.differential.quantised import quantised_layers

GRAPHS_PER_FUNCTION = 25
GRAPHS = int(os.environ.get("BASALT_RANDOM_GRAPHS", 100))
FIRST_SEED = int(os.environ.get("BASALT_RANDOM_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + GRAPHS // GRAPHS_PER_FUNCTION)


def options_for(seed):
    """Each target in turn: with every pass, then with a random few skipped, with every pass again, and with none."""
    some = sorted(random.Random(seed).sample(passes.OPTIONAL, 2))
    skipped = [[], some, [], some, [], list(passes.OPTIONAL)][(seed + seed // 12) % 6]
    return {"target": list(TARGETS)[(seed + seed // 4) % len(TARGETS)], "skipped": skipped, "threads": 1 + seed % 5 % 3}


@functools.cache
def graphs_for(seed):
    return draw_scripts(seed, GRAPHS_PER_FUNCTION)


def check(scripts, options):
    reports = ["\n".join(shrunk(script, fault, **options)) for script, fault in faults(scripts, **options).items()]
    if reports:
        pytest.fail("\n\n".join([f"with {options}:", *reports]), pytrace=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_match_their_references(seed):
    check(graphs_for(seed), options_for(seed))


def test_the_graphs_have_every_kind_of_thing():
    drawn = "\n".join(script for seed in range(8) for script in graphs_for(seed))
    kinds = ("chosen(", "].set(", "].add(", "bc.attention(", '"float16"', '"bfloat16"', '"int8"', "bc.conv2d(")
    assert [kind for kind in kinds if kind not in drawn] == []


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_large_products_match_their_references(seed):
    check(draw_scripts(seed, 5, large_products), options_for(seed))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + max(len(SEEDS) // 4, len(ALL_TARGETS))))
def test_quantised_layers_match_their_references(seed):
    target = list(ALL_TARGETS.values())[seed % len(ALL_TARGETS)]
    check(draw_scripts(seed, 8, quantised_layers), options_for(seed) | {"target": target})


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_chains_match_their_references(seed, monkeypatch):
    target = eager_to_chain(monkeypatch, list(TARGETS)[seed % len(TARGETS)], (32768, 65536, 98304)[seed % 3])
    check(draw_networks(seed, 5), {"target": target, "threads": (1, 2, 3, 9, 2)[seed % 5]})
