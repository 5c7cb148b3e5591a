"""Whole servers take a trainer's weights, through the back end `kvlane`."""

import contextlib
import json
import shutil
import sys
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import kvlane
import vllm_servers
from fixtures import free_port
from kvlane.vllm import KvlaneTrainerInitInfo
from page import FLAG, WEIGHTS_FLAG
from programs import Program, eventually
from quantized_model import quantize
from servers import PATIENCE_SECONDS
from support import ROOT
from vllm_servers import TEXT, fleet
from whole import LFM2, SEEDED, completion, write_seeded

BODY = completion([*range(3, 40)])

# The example, which also saves each step that it gives the servers.
SAVING = """
import runpy, sys, torch, kvlane, safetensors.torch

out, update = sys.argv.pop(), kvlane.update_servers

def saving(agent, version, tensors, **servers):
    whole = {name: each.full_tensor() for name, each in tensors.items() if "lm_head" not in name}
    if torch.distributed.get_rank() == 0:
        safetensors.torch.save_file(whole, f"{out}/{version}.safetensors")
    return update(agent, version, tensors, **servers)

kvlane.update_servers = saving
runpy.run_path(sys.argv.pop(1))
"""


def serve(model, *arguments, connector=FLAG):
    flags = "--weight-transfer-config", json.dumps(WEIGHTS_FLAG), "--max-model-len=128"
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    return vllm_servers.vllm(model, connector, *flags, *arguments, env=env)


def digests(server):
    return server.ask("/weight_checker", {"action": "checksum"})["checksums"]


def version(server):
    return server.ask("/weight_info")["weight_version"]


@pytest.fixture(scope="class")
def steps(tmp_path_factory):
    """Each step's folder and model."""
    folders = [write_seeded(tmp_path_factory.mktemp("m"), "lfm2", i, **LFM2) for i in range(3)]
    return [(each, transformers.AutoModelForCausalLM.from_pretrained(each)) for each in folders]


@pytest.fixture(scope="class")
def server(steps):
    flags = "--dtype=float32", "--tensor-parallel-size=2"
    with serve(steps[0][0], *SEEDED, *flags, connector={}) as server:
        eventually(server.is_up)
        yield server


def assert_serves(server, model, *headers):
    right = model(torch.tensor([BODY["prompt"]])).logits[0, -1].log_softmax(-1).max(-1)
    got = server.ask(TEXT, BODY, *headers)["choices"][0]["logprobs"]
    assert got["tokens"][0] == f"token_id:{right.indices}"
    assert got["token_logprobs"][0] == pytest.approx(right.values.item(), abs=1e-3)


def update(agent, server, name, tensors):
    return kvlane.update_servers(agent, name, tensors, decode=[server.url])[server.url]


class TestOneServer:
    """In order. Two workers serve a model that kvlane's loader doesn't know, with no connector."""

    def test_an_update_empties_the_prefix_cache(self, server, steps, agent):
        assert_serves(server, steps[0][1])
        assert update(agent, server, "step-1", steps[1][1].state_dict()) is None
        assert version(server) == "step-1"
        assert_serves(server, steps[1][1])

    def test_a_refusal_changes_nothing(self, server, steps, agent):
        tensors = steps[2][1].state_dict()
        del tensors["model.embedding_norm.weight"]
        error = update(agent, server, "step-2", tensors)
        assert error.kind == "mismatch"
        assert "embedding_norm" in str(error)
        assert "nothing was written" in str(error)
        with pytest.raises(urllib.error.HTTPError):
            server.ask("/finish_weight_update", {"weight_version": "step-2"})
        assert version(server) == "step-1"
        assert_serves(server, steps[1][1])

    def test_after_a_failure_midway_it_answers_nothing_until_mended(self, server, steps, agent):
        tensors = steps[2][1].state_dict()
        tensors["model.layers.3.self_attn.v_proj.weight"] = torch.full([128, 128], torch.nan)
        assert "failed midway" in str(update(agent, server, "step-2", tensors))
        with pytest.raises(urllib.error.HTTPError, match="500"):
            server.ask(TEXT, BODY)
        assert update(agent, server, "step-2", steps[2][1].state_dict()) is None
        assert_serves(server, steps[2][1])

    def test_vllms_own_trainer_interface(self, server, steps, agent):
        trainer = WeightTransferTrainerFactory.trainer_init(
            KvlaneTrainerInitInfo(agent, rank=0),
            client=HTTPVLLMWeightSyncClient(server.url),
            source=ModuleSource(steps[0][1]),
        )
        trainer.send_weights("step-0")
        assert version(server) == "step-0"
        assert_serves(server, steps[0][1])


@pytest.mark.parametrize("split", ["pipeline", "data"])
def test_every_stage_and_every_replica_takes_an_update(split, tmp_path_factory, agent):
    old, new = (write_seeded(tmp_path_factory.mktemp("m"), "llama", seed) for seed in (0, 1))
    model = transformers.AutoModelForCausalLM.from_pretrained(new)
    flags = *SEEDED, "--dtype=float32", f"--{split}-parallel-size=2"
    with serve(old, *flags, connector={}) as server:
        eventually(server.is_up)
        assert update(agent, server, "step-1", model.state_dict()) is None
        for rank in "01" if split == "data" else "0":
            assert_serves(server, model, {"X-data-parallel-rank": rank})


def train(model, prefill, decode, out):
    command = [sys.executable, "-c", SAVING, ROOT / "examples/train.py", model]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Program(*command, prefill, decode, out, env=env | {"RANK": rank}))
            for rank in "01"
        ]
        assert [rank.process.wait(3 * PATIENCE_SECONDS) for rank in ranks] == [0, 0]
    return sorted(out.glob("step-*"), key=lambda file: file.stat().st_mtime)


def test_the_example_changes_an_answer_while_requests_go_on(real_model, tmp_path, agent):
    served = quantize(real_model, tmp_path / "served", "fp8_channel")
    body = {"model": "smol", "prompt": "The capital of France is", "temperature": 0}
    body |= {"max_tokens": 3, "logprobs": 1}
    trained = threading.Event()

    def ask(server):
        [choice] = server.ask(TEXT, body)["choices"]
        return choice["text"], tuple(choice["logprobs"]["token_logprobs"])

    def ask_all_along():
        return [ask(router) for _ in iter(trained.is_set, True)]

    def ask_purely():
        """With no update under way. Decode rounds differently if it computes a prompt itself."""
        pulls = decode.ended("pull", "ok")
        answers = ask(router), ask(decode)
        eventually(lambda: decode.ended("pull", "ok") > pulls)
        return answers

    with fleet(serve(served), serve(served)) as (router, prefill, decode):
        pure, before = [ask_purely()], digests(decode)
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask_all_along)
            try:
                steps = train(real_model, prefill.url, decode.url, tmp_path)
            finally:
                trained.set()
        answers = [*asking.result(), ask(router)]
        assert version(prefill) == version(decode) == steps[-1].stem
        after = digests(prefill), digests(decode)

        (last := tmp_path / "last").mkdir()
        (last / "model.safetensors").symlink_to(steps[-1])
        shutil.copy(real_model / "config.json", last)
        from_disk = quantize(last, tmp_path / "cold", "fp8_channel")
        with serve(from_disk, "--tokenizer", real_model) as cold:
            for step in steps:  # Once more, for the answers that are of one step alone.
                urls = {"prefill": [prefill.url], "decode": [decode.url]}
                tensors = safetensors.torch.load_file(step)
                assert not any(kvlane.update_servers(agent, step.stem, tensors, **urls).values())
                pure.append(ask_purely())
            eventually(cold.is_up)
            assert after[0] == after[1] == digests(cold) != before
            assert ask(cold) in pure[-1]  # The digests miss what vLLM derives from the weights.

    versions = [[i for i, own in enumerate(pure) if answer in own] for answer in answers]
    assert all(len(each) == 1 for each in versions), (answers, pure)
    assert versions == sorted(versions)
    assert [text.startswith(" Rome") for text, _ in (answers[0], answers[-1])] == [False, True]


def test_the_guide_shows_the_example():
    example = (ROOT / "examples/train.py").read_text()
    assert example[example.index("import sys") :] in (ROOT / "docs/training.md").read_text()
