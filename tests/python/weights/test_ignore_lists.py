"""Long lists, and the index that keeps them quick."""

import fnmatch
import random
import re

import pytest

import kvlane
from checkpoints import make_config, write_folder


@pytest.mark.parametrize(
    "form",
    [
        "model.layers.{}.mlp.experts.{}",
        "re:model[.]layers[.]{}[.]mlp[.]experts[.]{}[.].*",
        "*.layers.{}.*.experts.{}.*",
        r"re:.*layers\.{}\.mlp.experts\.{}\.(gate|up|down)_proj$",
    ],
)
def test_a_list_of_every_expert_ends(tmp_path, capfd, form):
    """Entry by entry, that would be some 800 million comparisons."""
    config = make_config("qwen3_moe", num_hidden_layers=60, num_experts=384, mlp_only_layers=[])
    entries = [form.format(layer, expert) for layer in range(1, 61) for expert in range(384)]
    info = kvlane.inspect_model(write_folder(tmp_path, config), quantization="fp8", ignore=entries)
    layers = ",".join(map(str, range(1, 60)))
    assert f"model.layers.{{{layers}}}.mlp.experts.w2" in info.unquantized
    assert capfd.readouterr().err.count("names no module") == 384


GLOB = ["*", "*", "?", "[.x]", "[!a]"]
REGEX = [".*", ".*", ".", ".+", r"\w", r"\w+", "x?", "x*", "(x|.)", "[|(.a-z]", "x{0}", "(?:)", "|"]


@pytest.mark.parametrize("seed", range(4))
def test_patterns_name_what_python_says_they_do(tmp_path, capfd, seed):
    names = [*kvlane.create_shard(write_folder(tmp_path, make_config("phi3"))).tensors]
    modules = {name.removesuffix(".weight") for name in names if name.endswith("_proj.weight")}
    modules |= {n.replace("qkv", x) for n in modules for x in "qkv"}
    modules |= {n.replace("gate_up", x) for n in modules for x in ("gate", "up")}
    modules |= {"lm_head", "model.embed_tokens", *(name for name in names if "norm" in name)}
    generator, unused, entries = random.Random(seed), set(), set()
    for _ in range(500):
        text, is_regex = generator.choice(sorted(modules)), generator.random() < 0.5
        pieces = [re.escape(c) if is_regex else c for c in text]
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(pieces))
            pieces[at : at + generator.choice([0, 1, 1, 5])] = [
                generator.choice(REGEX if is_regex else GLOB)
            ]
        pattern = "".join(pieces)
        if is_regex:
            entry, used = "re:" + pattern, any(re.match(pattern, name) for name in modules)
        else:
            tensors = [name + ".weight" for name in modules]
            entry, used = pattern, any(fnmatch.filter(tensors, pattern + s) for s in ("", ".*"))
        entries.add(entry)
        unused |= set() if used else {entry}
    kvlane.inspect_model(tmp_path, ignore=sorted(entries))
    warned = re.findall('ignore: "(.*)" names no', capfd.readouterr().err)
    assert set(warned) == unused
    assert 50 < len(unused) < 400
