"""Models with seeded weights on whole servers, set up as they are deployed."""

import itertools

import pytest

from programs import eventually
from vllm_servers import TEXT, fleet
from whole import LFM2, SEEDED, alone, assert_same, completion, vllm, write_seeded

LENGTHS = (5, 33, 64, 65, 200)
HYBRIDS = {
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 32,
        "head_dim": 64,
    },
    "lfm2": LFM2,
}
QWEN_3_5 = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_model(family, tmp_path):
    model = write_seeded(tmp_path, family, **HYBRIDS[family])
    with vllm(model, *SEEDED) as prefill, vllm(model, *SEEDED) as decode:
        eventually(lambda: prefill.is_up() and decode.is_up())
        for body in map(completion, LENGTHS):
            right = alone(prefill, body)  # First, since a first step may compile for a lease.
            assert_same(decode.ask(TEXT, prefill.prefill(TEXT, body)), right)
        eventually(lambda: decode.ended("pull", "ok") == len(LENGTHS))
        assert decode.prompt_tokens("local_compute") == len(LENGTHS)


def test_qwen_3_5_from_two_ranks_to_one_and_back(tmp_path):
    model = write_seeded(tmp_path, "qwen3_5_text", **QWEN_3_5)
    flags = *SEEDED, "--dtype=bfloat16"  # The CPU's kernels take no other.
    with vllm(model, *flags, "--tensor-parallel-size=2") as two, vllm(model, *flags) as one:
        eventually(lambda: two.is_up() and one.is_up())
        for prefill, decode in ((two, one), (one, two)):
            # Rounding may turn a greedy choice. So the tokens are forced, and their odds compared.
            for body in (completion(tokens, allowed_token_ids=[7]) for tokens in LENGTHS):
                got = decode.ask(TEXT, prefill.prefill(TEXT, body))
                assert_same(got, alone(one, body), tolerance=0.25)  # Prompts differ by 2 or so.
        eventually(
            lambda: two.ended("pull", "ok") == 2 * one.ended("pull", "ok") == 2 * len(LENGTHS)
        )
        for server in (one, two):
            assert server.prompt_tokens("external_kv_transfer") == sum(LENGTHS) - len(LENGTHS)


def test_from_either_data_parallel_rank_to_either(tmp_path):
    model, flags = write_seeded(tmp_path, "llama"), (*SEEDED, "--data-parallel-size=2")
    with vllm(model, *flags) as prefill, vllm(model, *flags) as decode:
        eventually(lambda: prefill.is_up() and decode.is_up())
        addresses = set()
        for ranks in itertools.product("01", repeat=2):
            there, here = ({"X-data-parallel-rank": rank} for rank in ranks)
            body = completion(100)
            leg = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            params = prefill.ask(TEXT, body | leg, there)["kv_transfer_params"]
            addresses.add(params["kvlane_tickets"][0][0].split("/")[1])
            got = decode.ask(TEXT, body | {"kv_transfer_params": params}, here)
            assert_same(got, alone(prefill, body))
        assert len(addresses) == 2
        for rank in "01":
            pulls = f'engine="{rank}",kind="pull",model_name="smol",outcome="ok"'
            eventually(lambda: decode.metric("vllm:kvlane_requests_total", pulls) == 2)  # noqa: B023
        assert decode.prompt_tokens("local_compute") == 4


@pytest.fixture(scope="class")
def streaming(tmp_path_factory):
    model = write_seeded(tmp_path_factory.mktemp("model"), "llama")
    secret = tmp_path_factory.mktemp("keys") / "secret"
    secret.write_text("0123456789abcdef" * 2)
    extra = {"bidirectional_kv_xfer": True, "secret_file": str(secret)}
    options = {"env": {"VLLM_SERVER_DEV_MODE": "1"}, "kv_load_failure_policy": "recompute"}
    flags = *SEEDED, "--max-num-batched-tokens=64", "--max-num-seqs=8"
    pair = (
        vllm(model, *flags, kv_connector_extra_config=extra | own, **options)
        for own in ({"transfer_mode": "push"}, {})
    )
    with fleet(*pair) as started:
        yield started


class TestBothLegsAtOnce:
    def test_behind_the_router(self, streaming):
        router, prefill, decode = streaming
        for body in map(completion, (9, *LENGTHS, 450)):  # The router learns from the first.
            assert_same(router.ask(TEXT, body), alone(prefill, body))
        eventually(lambda: decode.ended("pull", "ok") == prefill.ended("offer", "ok") == 7)
        assert decode.prompt_tokens("local_compute") == 7

    def test_a_second_turn(self, streaming):
        _, prefill, decode = streaming
        first = completion(150, max_tokens=80, return_token_ids=True)
        answer = decode.ask(TEXT, prefill.prefill(TEXT, first))
        prefill.open("/reset_prefix_cache", b"").close()
        second = completion(first["prompt"] + answer["choices"][0]["token_ids"] + [7] * 100)
        leg = {"max_tokens": 1, "kv_transfer_params": answer["kv_transfer_params"]}
        params = prefill.ask(TEXT, second | leg)["kv_transfer_params"]
        assert_same(
            decode.ask(TEXT, second | {"kv_transfer_params": params}), alone(prefill, second)
        )
        eventually(lambda: prefill.ended("pull", "ok") == 1)
        assert prefill.prompt_tokens("external_kv_transfer") == 150 + 80 - 1

    def test_an_update_of_one_side_and_then_of_the_other(self, streaming, tmp_path):
        router, prefill, decode = streaming
        update = {"weights_path": str(write_seeded(tmp_path, "llama", seed=1))}
        answers, body = [], completion(100)
        for server, outcome in ((prefill, "mismatch"), (decode, "ok")):
            for path, sent in [
                ("/pause", b""),
                ("/collective_rpc", {"method": "reload_weights", "kwargs": update}),
                ("/resume", b""),
            ]:
                server.open(path, sent).close()
            before = decode.ended("pull", outcome)
            answers.append(router.ask(TEXT, body))
            assert_same(answers[-1], alone(decode, body))
            eventually(lambda: decode.ended("pull", outcome) == before + 1)  # noqa: B023
        assert len({str(each["choices"][0]["logprobs"]["tokens"]) for each in answers}) == 2
