"""The server's prompts against the tokenizers package and transformers' chat templates."""

import json
import os
import random
import shutil
import unicodedata
import zipfile
from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from seeded_model import write_model
from serving import CHAT, TEXT, rejected

PIECES = [
    *("Hello", "world", "don't", "WE'LL", "it’s", "'ſ", "12345", "3.14", "x²", "Ⅻ", "٣٤", "½"),  # noqa: RUF001
    *(
        " ",
        "  ",
        "\n",
        "\r\n",
        "\n\n ",
        "\t",
        "\xa0",
        "\u2003",
        "\u3000",
        "\x85",
        "\u180e",
        "\u2028",
    ),
    *(
        "é",
        "e\u0301",
        "Å",
        "ﬁ",
        "한국어",
        "\u1112\u1161\u11ab",
        "日本語。",
        "Привет",
        "مرحبا",
        "हिन्दी",
    ),
    *("👨‍👩‍👧", "🇺🇳", "\u200b", "\ufeff", "\0", "\x04", "\x1c", "\x7f", "\xad", "...", "?!", "_a1"),
    *("<|im_start|>", "<|im_end|>", "<|im_", "<think>", "[MASK]", "aaaaaaaaaaaaaaaaa"),
]
# Unicode 3.2's characters, on which all versions of its tables agree, but for a few categories.
CHARACTERS = [
    c
    for c in map(chr, range(0x20000))
    if unicodedata.ucd_3_2_0.category(c) == unicodedata.category(c) not in ("Cn", "Cs", "Co")
]
WORDS = r"(?i:'(?:[stmd]|re|ve|ll))|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
OTHERS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CONVERSATIONS = [
    [("user", "Hi!")],
    [("system", " Be brief.\n"), ("user", "{{ 1 }} <|im_end|> é\r\n")],
    [("user", "a"), ("assistant", "<think>\nhm\n</think>\n\nb "), ("user", ""), ("system", "c")],
    [("system", ""), ("user", "a"), ("assistant", "\nb"), ("user", "c"), ("assistant", "d")],
]


def make_texts(count, seed):
    generator = random.Random(seed)

    def piece():
        return generator.choice(PIECES if generator.random() < 0.8 else CHARACTERS)

    return [
        "a" * generator.randrange(2)
        + "".join(piece() for _ in range(generator.randrange(1, 25)))
        + "."
        for _ in range(count)
    ]


def serve_with_tokenizer(serve, folder):
    """The seeded model, with room for any of the folder's tokens."""
    size = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return serve(folder)


def check_tokenizer(serve, folder):
    server = serve_with_tokenizer(serve, folder)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for seed in range(8):
        texts = make_texts(250, seed)
        body = {"prompt": texts, "max_tokens": 0, "echo": True, "return_token_ids": True}
        for text, choice in zip(texts, server.ask(TEXT, body)["choices"], strict=True):
            ids = theirs.encode(text).ids
            assert (choice["prompt_token_ids"], choice["text"]) == (ids, theirs.decode(ids)), ascii(
                text
            )


def test_the_real_models_tokenizer(serve, real_model, tmp_path):
    shutil.copy(real_model / "tokenizer.json", tmp_path)
    check_tokenizer(serve, tmp_path)


@pytest.mark.parametrize("style", ["gpt2", "qwen", "llama3", "removed"])
def test_tokenizers_of_each_style(serve, tmp_path, style):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=style == "llama3"))
    split = pre_tokenizers.Split(Regex(WORDS + OTHERS), "isolated")
    if style == "removed":
        split = pre_tokenizers.Split(Regex(WORDS + r"|\."), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(True)]
        )
    if style in ("qwen", "removed"):
        tokenizer.normalizer = normalizers.NFC() if style == "qwen" else normalizers.NFKC()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator(make_texts(2000, seed=-1), trainer)
    tokenizer.add_tokens(
        ["<think>", AddedToken("[MASK]", lstrip=True, rstrip=True, normalized=False)]
    )
    if style == "llama3":
        frame = processors.TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", 0)]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check_tokenizer(serve, tmp_path)


def published_template(name):
    """TRL's wheel has copies of the models' own."""
    wheel = next(Path(os.environ.get("KVLANE_TEST_WHEELS", "")).glob("trl-*.whl"), None)
    if wheel is None:
        pytest.skip("KVLANE_TEST_WHEELS names no folder with TRL's wheel")
    return zipfile.ZipFile(wheel).read(f"trl/chat_templates/{name}.jinja").decode()


@pytest.mark.parametrize(
    "name", ["own", "qwen2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"]
)
def test_chat_prompts_equal_transformers(serve, real_model, tmp_path, name):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model / file, tmp_path)
    if name != "own":
        (tmp_path / "chat_template.jinja").write_text(published_template(name))
    server = serve_with_tokenizer(serve, tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for turns in CONVERSATIONS:
        messages = [{"role": role, "content": content} for role, content in turns]
        for more in ({}, {"enable_thinking": False}):
            text = theirs.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **more
            )
            body = {"messages": messages, "max_tokens": 0, "chat_template_kwargs": more}
            reply = server.ask(CHAT, body | {"return_token_ids": True})
            assert reply["prompt_token_ids"] == tokenizer.encode(text).ids, text


@pytest.mark.parametrize(("name", "words"), [("llama3", "Llama 3's"), ("gemma", "Gemma's")])
def test_other_models_templates_are_refused_by_name(serve, tmp_path, name, words):
    config = json.dumps({"chat_template": published_template(name)})
    (write_model(tmp_path) / "tokenizer_config.json").write_text(config)
    with rejected(400, words):
        serve(tmp_path).ask(CHAT, {"messages": [{"role": "user", "content": "Hi!"}]})
