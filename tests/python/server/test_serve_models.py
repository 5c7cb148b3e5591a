"""What the server makes of a model's files: shard files, heads, and the generation config."""

import contextlib
import json
import shutil

import numpy as np
import pytest

import kvlane
from checkpoints import write_folder
from seeded_model import CONFIG, TEMPLATE, write_model
from serving import CHAT, TEXT, answer, await_log, prompt_of, rejected
from support import command

BODY = {"prompt": "abc"}


def shard_folder(folder, model, size, **options):
    folder.mkdir(exist_ok=True)
    shutil.copy(model / "tokenizer.json", folder)
    for rank in range(size):
        shard = kvlane.load_shard(model, tp_rank=rank, tp_size=size, **options)
        shard.save(folder / f"rank-{size - rank}.safetensors")
    return folder


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


@pytest.mark.parametrize(("size", "name"), [(1, "rank-1.safetensors"), (1, ""), (3, "")])
def test_shard_files_answer_as_their_checkpoint_does(serve, seeded, tmp_path, size, name):
    folder = shard_folder(tmp_path / "shards", seeded, size, quantization="fp8")
    options = {"tp": size, "on_hand_off_failure": "fail", "update_root": tmp_path}
    whole, sharded = serve(quantization="fp8", **options), serve(model=folder / name, **options)
    assert answer(sharded, whole.prefill(TEXT, BODY)) == answer(whole, BODY)
    before = answer(sharded, BODY)
    write_model(tmp_path / "next", seed=1)
    for server in (whole, sharded):
        server.ask("/update_weights", {"folder": "next", "version": "1"})
    assert answer(sharded, BODY) == answer(whole, BODY) != before


def test_a_shard_file_in_a_checkpoints_place_brings_its_version(serve, seeded, tmp_path, capfd):
    shutil.copy(seeded / "config.json", tmp_path)
    kvlane.load_shard(seeded, version="step-7").save(tmp_path / "model.safetensors")
    await_log(capfd, 1, lambda line: "which a shard file is not" in line)
    assert serve(model=tmp_path).ask("/health")["weights_version"] == "step-7"


def test_shard_files_that_are_not_one_whole_model_are_refused(seeded, tmp_path):
    def refusal(model, tp, status=2):
        return command("serve", "--port=0", f"--model={model}", f"--tp={tp}", status=status)

    folder = shard_folder(tmp_path / "shards", seeded, 3)
    last = folder / "rank-1.safetensors"
    assert "a shard for tp 3, not 1" in refusal(folder, 1)
    assert "no shard file for rank 0" in refusal(last, 3)
    assert "give its folder" in refusal(seeded / "model.safetensors", 1)
    kvlane.load_shard(seeded, tp_rank=1, tp_size=3).save(last)
    assert "are both rank 1" in refusal(folder, 3)
    kvlane.load_shard(seeded, tp_rank=2, tp_size=3, version="other").save(last)
    assert "differ in weights_version" in refusal(folder, 3)
    kvlane.load_shard(write_model(tmp_path / "other", seed=1), tp_rank=2, tp_size=3).save(last)
    assert "different norms" in refusal(folder, 3, status=1)
    for key, value in (("layout", "marlin"), ("fp8_dtype", "float8_e4m3fnuz")):
        kvlane.load_shard(seeded, quantization="fp8", **{key: value}).save(last)
        assert f"made with {key} {value}" in refusal(last, 1, status=1)


def test_the_files_head_answers_and_a_tied_server_refuses_it(serve, seeded, tmp_path):
    both = configure(write_model(tmp_path / "both"), tie_word_embeddings=True)
    assert answer(serve(model=both), BODY) == answer(serve(), BODY)
    ones = np.ones((259, 96), np.float32)
    tensors = {
        name: ones if "embed" in name else np.asarray(tensor)
        for name, tensor in kvlane.load_shard(seeded).tensors.items()
        if name.endswith(".weight") and "lm_head" not in name
    }
    tied = write_folder(tmp_path / "tied", CONFIG | {"tie_word_embeddings": True}, tensors)
    server = serve(model=tied, update_root=tmp_path)
    with rejected(400, "differs from the embedding"):
        server.ask("/update_weights", {"folder": "both", "version": "1"})


def test_an_update_with_other_windows_or_a_faulty_config_is_refused(serve, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    windows = {"model_type": "mistral", "sliding_window": 8}
    ours = configure(write_model(tmp_path / "ours"), **windows, layer_types=kinds)
    server = serve(model=ours, update_root=tmp_path)
    for changes, words in [
        ({"layer_types": kinds[::-1]}, "config.json describes"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is missing"),
    ]:
        configure(ours, **windows, **changes)
        with rejected(400, words):
            server.ask("/update_weights", {"folder": "ours", "version": "1"})


def test_the_generation_config_says_what_ends_an_answer(serve, tmp_path, capfd):
    tokens, _ = answer(serve(), BODY)
    last = next(i for i in range(2, len(tokens)) if tokens[i] not in tokens[:i])
    configure(write_model(tmp_path), eos_token_id=tokens[0])
    settings = {"eos_token_id": [tokens[last]], "top_k": 20, "top_p": 1, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert answer(serve(model=tmp_path), BODY | {"ignore_eos": False})[0] == tokens[: last + 1]
    await_log(capfd, 1, lambda line: "sets repetition_penalty, top_k, which" in line)


def test_a_config_with_kv_scales_gets_an_fp8_cache(serve, seeded, tmp_path):
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float"}}
    config = write_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))
    kvlane.load_shard(config.parent).save(tmp_path / "shard")
    body = {"prompt": prompt_of(20)}
    right = answer(serve(kv_cache_dtype="fp8"), body)
    assert answer(serve(), body) != right
    for model in (config.parent, tmp_path / "shard"):
        assert answer(serve(model=model), body) == right


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        ({}, 4),
        ({"split_special_tokens": True}, 13),
        ({"added_tokens_decoder": {"7": {"content": "<a>"}, "258": {"content": "<|im_end|>"}}}, 2),
        ({"additional_special_tokens": ["<|im_end|>", "<a>"]}, None),
    ],
)
def test_the_tokenizers_config_is_followed_or_refused(serve, tmp_path, config, tokens):
    (write_model(tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    server, body = serve(model=tmp_path), {"prompt": "<a><|im_end|>", "max_tokens": 1}
    with contextlib.nullcontext() if tokens else rejected(400, "additional_special_tokens"):
        assert server.ask(TEXT, body)["usage"]["prompt_tokens"] == tokens


def test_special_tokens_frame_a_completion_by_default_and_a_chat_on_request(serve, tmp_path):
    file = write_model(tmp_path) / "tokenizer.json"
    frame = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "bos"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"bos": {"ids": [256]}},
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": frame}))
    server = serve(model=tmp_path)
    body = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "return_token_ids": True}

    def first_token(path, asked):
        reply = server.ask(path, body | {"max_tokens": 1, "add_special_tokens": asked})
        return (reply if path == CHAT else reply["choices"][0])["prompt_token_ids"][0]

    assert [first_token(TEXT, asked) for asked in (None, True, False)] == [256, 256, ord("a")]
    assert [first_token(CHAT, asked) for asked in (None, True, False)] == [257, 256, 257]


def test_a_chat_template_sees_the_clients_variables(serve, tmp_path):
    template = "{{ note }}{{ messages[0].reasoning_content }}" + TEMPLATE
    (write_model(tmp_path) / "chat_template.jinja").write_text(template)
    server, message = serve(model=tmp_path), {"role": "user", "content": "?"}

    def count(message, **more):
        body = {"messages": [message], "max_tokens": 1, **more}
        return server.ask(CHAT, body)["usage"]["prompt_tokens"]

    assert count(message, chat_template_kwargs={"note": "abc"}) == count(message) + 3
    assert count(message | {"reasoning_content": "ab"}) == count(message) + 2
    with rejected(400, '"note"'):
        count(message, chat_template_kwargs={"note": ["abc"]})
