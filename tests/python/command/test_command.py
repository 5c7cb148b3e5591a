import json
import os
import subprocess

import pytest

from checkpoints import make_config, write_folder
from support import ROOT, command, transports


def test_demo_states_size_time_and_transport():
    output = command("demo")
    for words in ("128 MiB", "first contact", "warm hand-off", "ucx shared memory", "verified"):
        assert words in output


def test_bench_gives_each_figure_with_its_reference():
    # 70 tokens, so that the last block is partial.
    model = ROOT / "configs/models/deepseek-v3.toml"
    report = json.loads(command("bench", "--json", "--model", model, "--tokens=70", "--rounds=1"))
    rows = [(row["name"], row["run_bytes"], row["ceiling"][:6]) for row in report["results"]]
    assert rows == [
        *[("hand-off", 18432, "memcpy")] * 2,
        *[("hand-off", 18432, "one TC")] * len(transports()),
        *[("TP 1 to 4", 256, "TP 1 t"), ("to FP8", 16384, "to BF1"), ("streamed", 16384, "all at")]
        * 2,
        ("insert", 9216, "memcpy"),
    ]
    assert report["results"][0]["bytes"] == 70 * 61 * 576 * 2
    for row in report["results"]:
        assert row["gb_per_s"] == pytest.approx(row["bytes"] / row["seconds"][0] / 1e9)
        assert row["ms"] == pytest.approx(row["seconds"][0] * 1e3)
        assert row["ratio"] == pytest.approx(row["gb_per_s"] / row["ceiling_gb_per_s"])
    assert 0 < report["staging_bytes"] <= 64 << 20


def test_bench_table_names_the_transport_really_used():
    flags = "--mib=2", "--rounds=1", "--dtype=fp8", "--transport=ucx"
    table = command("bench", *flags, env={"UCX_TLS": "tcp"})
    rows = [line for line in table.splitlines() if line.startswith("hand-off")]
    assert len(rows) == 3
    assert all("ucx tcp/lo" in row and "one TCP stream" in row for row in rows)
    streamed = [line.split() for line in table.splitlines() if line.startswith("streamed")]
    assert [row[6] for row in streamed] == ["-", "-"]
    assert "the wait that is" in table


@pytest.mark.parametrize(("family", "elements"), [("llama", 2 * 2 * 32), ("deepseek_v3", 112)])
def test_bench_takes_a_models_folder(tmp_path, family, elements):
    config = make_config(family)
    write_folder(tmp_path, config)
    (trace := tmp_path / "trace.jsonl").write_text(TRACE)
    report = json.loads(
        command("bench", "--json", "--model", tmp_path, "--mib=8", "--trace", trace)
    )
    layers = config["num_hidden_layers"]
    assert report["gb"] == pytest.approx((3000 - 1024) * layers * elements * 2 / 1e9)


TRACE = """\
{"timestamp": 0, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3]}
{"timestamp": 4, "input_length": 1300, "output_length": 9, "hash_ids": [1, 2, 4]}
{"timestamp": 9000, "input_length": 600, "output_length": 9, "hash_ids": [5, 2]}
"""


@pytest.mark.parametrize(
    "saved", [TRACE.encode(), f"\n{TRACE}\n".replace("\n", "\r\n").encode("utf-16")]
)
def test_a_trace_is_replayed_without_its_known_prefixes(tmp_path, saved):
    (trace := tmp_path / "trace.jsonl").write_bytes(saved)
    report = json.loads(
        command("bench", "--json", "--model=smollm2-135m", "--mib=32", "--trace", trace)
    )
    assert (report["requests"], report["scale"]) == (3, 1)
    assert report["skipped"] == pytest.approx(1024 / 3000)
    assert report["gb"] == pytest.approx((3000 - 1024) * 30 * 2 * 3 * 64 * 2 / 1e9)
    assert [row["path"].split()[-1] for row in report["results"]] == ["memory", "memory", "tcp/lo"]
    assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in report["results"])


def test_a_broken_trace_is_named_by_its_line(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(TRACE.replace("1300", "-1"))
    assert "trace.jsonl, line 2: input_length" in command("bench", "--trace", trace, status=2)


def test_doctor_lists_what_works_and_fails_on_what_does_not():
    output = command("doctor")
    for words in ("highway", "tcp/lo", "cpu: ", "over ucx shared memory", "over mapped memory"):
        assert words in output
    assert "ucx, network" in output
    assert "Verdict: kvlane works" in output
    assert "check UCX_TLS" in command("doctor", status=1, env={"UCX_TLS": "no_such_transport"})


@pytest.mark.skipif(len(transports()) < 2, reason="it needs both libraries")
def test_doctor_does_not_blame_one_library_for_the_other():
    flags = {"env": os.environ | {"UCX_NET_DEVICES": "nope0"}, "capture_output": True, "text": True}
    done = subprocess.run([ROOT / "build/kvlane", "doctor"], timeout=60, check=False, **flags)
    assert "hand-offs failed (ucx, " in done.stdout
    assert "works, over libfabric shared memory" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "Subcommands"),
        (["serve-coffee"], 2, "serve-coffee"),
        (["bench", "--rounds=0"], 2, "--rounds"),
        (["bench", "--listen=127.0.0.1"], 2, "--listen"),
        (["bench", "--listen=127.0.0.1:29300", "--data-ports=7"], 2, "data_ports"),
        (["bench", "--requests=5"], 2, "--trace"),
        (["bench", "--model=gpt"], 2, "llama-3.1-8b"),
        (["bench", "--model=Qwen/Qwen3-0.6B"], 2, "hf download Qwen/Qwen3-0.6B"),
        (["serve", "--port=0", "--model=Qwen/Qwen3-0.6B"], 2, "--local-dir Qwen3-0.6B"),
        (["bench", "--dtype=int4"], 2, "int4"),
        (["bench", "--model=qwen3-32b", "--tokens=16000000"], 1, "ask for fewer"),
    ],
)
def test_mistakes_are_named(arguments, status, words):
    assert words.lower() in command(*arguments, status=status).lower()
