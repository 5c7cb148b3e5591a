"""A tiny ChatML Llama with random weights and a token for each byte. It needs no package."""

import array
import json
import math
import random
import struct
from pathlib import Path

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
WIDTH, KV_WIDTH, MLP_WIDTH, VOCABULARY = 96, 48, 192, 256 + len(SPECIAL_TOKENS)
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 65536,
    "eos_token_id": 256,
    "dtype": "bfloat16",
}
LAYER_SHAPES = {
    "input_layernorm": [WIDTH],
    "post_attention_layernorm": [WIDTH],
    "self_attn.q_proj": [WIDTH, WIDTH],
    "self_attn.k_proj": [KV_WIDTH, WIDTH],
    "self_attn.v_proj": [KV_WIDTH, WIDTH],
    "self_attn.o_proj": [WIDTH, WIDTH],
    "mlp.gate_proj": [MLP_WIDTH, WIDTH],
    "mlp.up_proj": [MLP_WIDTH, WIDTH],
    "mlp.down_proj": [WIDTH, MLP_WIDTH],
}
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)


def write_weights(file: Path, seed: int) -> None:
    shapes = {"model.embed_tokens": [VOCABULARY, WIDTH], "lm_head": [VOCABULARY, WIDTH]}
    shapes["model.norm"] = [WIDTH]
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in LAYER_SHAPES.items()}
    generator, header, data = random.Random(seed), {}, b""
    for name, shape in shapes.items():
        mean, spread = (1, 0.1) if len(shape) == 1 else (0, 1.5 / math.sqrt(shape[1]))
        values = array.array("f", (generator.gauss(mean, spread) for _ in range(math.prod(shape))))
        halves = array.array("H", values.tobytes())[1::2].tobytes()
        offsets = [len(data), len(data) + len(halves)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += halves
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def make_tokenizer() -> dict[str, object]:
    """A token's id is its byte."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "added_tokens": [
            {"id": 256 + i, "content": text, "special": True}
            for i, text in enumerate(SPECIAL_TOKENS)
        ],
    }


def write_model(folder: Path, seed: int = 0) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / "model.safetensors", seed)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(make_tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder
