"""Tiny random models of many types, in each exportable scheme: none fails in silence."""

import json
import os

import pytest
import trials
from generate import TABLE, quiet

TYPES = json.loads(TABLE.read_text())["types"]
TRIED = [name for name, entry in TYPES.items() if entry.get("tried")]
# Text, experts, encoders, vision and speech. A fifth of the rest come with them.
WELL_KNOWN = """
    bloom falcon gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox llama mamba mistral opt phi3 qwen3 t5
    gpt_oss granitemoe hunyuan_v1_moe llama4 mixtral phimoe qwen3_moe
    albert bert distilbert electra modernbert roberta xlm-roberta
    clip gemma3 llava siglip vit
    hubert wav2vec2 whisper
""".split()  # noqa: SIM905
CHOSEN = TRIED if os.environ.get("QUANTD_ALL_TYPES") else sorted({*WELL_KNOWN, *TRIED[::5]})


def schemes_of(name):
    """PyTorch hangs on some types in bf16, which the microscaled formats need."""
    left = {} if TYPES[name].get("tried_microscaled") else trials.MICROSCALED
    return {scheme: bits for scheme, bits in trials.SCHEMES.items() if scheme not in left}


@pytest.fixture(scope="module")
def results(server):
    quiet()
    return {name: list(trials.trials(name, server.command(), schemes_of(name))) for name in CHOSEN}


@pytest.mark.parametrize("model_type", CHOSEN)
def test_what_is_said_to_load_is_right(results, model_type):
    assert len(results[model_type]) == len(schemes_of(model_type))
    assert [one for one in results[model_type] if one.fault and one.said == "Loads"] == []


def test_most_types_have_an_export_of_each_width(results):
    def served(found, bits):
        return any(one.good() and trials.SCHEMES[one.scheme] == bits for one in found)

    both = [name for name, found in results.items() if served(found, 4) and served(found, 8)]
    print(trials.summary(list(results.values())))
    assert len(results) >= 100
    assert len(both) >= 0.9 * len(results), results.keys() - both
