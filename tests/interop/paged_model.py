"""A transformers model whose attention keeps its KV in a paged cache, and nowhere else."""

import functools

import torch
import transformers

import kvlane

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "openai-community/gpt2",
]
BLOCK_SIZE = 16
POOL_BLOCKS = 32


def first_available_model():
    failures = []
    for name in MODELS:
        try:
            load(name)
        except OSError as error:
            failures.append(f"{name}: {error}")
        else:
            return name
    raise RuntimeError("no model could be downloaded:\n" + "\n".join(failures))


@functools.cache
def load(name):
    torch.set_num_threads(1)  # So that every process adds in the same order.
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


class PagedModel:
    def __init__(self, name, dtype, blocks, head_major=False, block_size=BLOCK_SIZE):
        self.name, self.model, self.blocks = name, load(name), torch.tensor(blocks)
        config = self.model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        inner = (heads, block_size) if head_major else (block_size, heads)
        shape = (config.num_hidden_layers, 2, POOL_BLOCKS, *inner, size * dtype.itemsize)
        # As bytes, because PyTorch can't index into FP8 on the CPU.
        self.bytes = torch.zeros(shape, dtype=torch.uint8)
        if head_major:
            self.bytes = self.bytes.transpose(3, 4)
        self.dtype, self.heads, self.block_size = dtype, heads, block_size
        self.written = lambda layer: None
        self.scales = (0.5, 0.25) if dtype.itemsize == 1 else (1.0, 1.0)
        self.length = 0

    def cache(self, rank=0, size=1):
        """One rank's heads."""
        layers = [tuple(layer) for layer in self.bytes.view(self.dtype).chunk(size, dim=4)[rank]]
        place = {"kv_heads": self.heads, "tp_rank": rank, "tp_size": size}
        return kvlane.Cache(layers, model=self.name, scales=[self.scales] * len(layers), **place)

    def slots(self, begin, end):
        tokens = torch.arange(begin, end)
        return self.blocks[tokens // self.block_size], tokens % self.block_size

    def stored(self):
        """The bytes of all tokens so far, in their order."""
        blocks, offsets = self.slots(0, self.length)
        return self.bytes[:, :, blocks, offsets].contiguous().numpy().tobytes()

    def attend(self, module, query, key, value, _mask, scaling=None, **_):
        end = self.length + query.shape[2]
        limit = torch.finfo(self.dtype).max
        past = []
        for plane, new, scale in zip(
            self.bytes[module.layer_idx], (key, value), self.scales, strict=True
        ):
            narrow = (new[0].transpose(0, 1) / scale).clamp(-limit, limit).to(self.dtype)
            plane[self.slots(self.length, end)] = narrow.contiguous().view(torch.uint8)
            wide = plane[self.slots(0, end)].contiguous().view(self.dtype).float() * scale
            past.append(wide.transpose(0, 1)[None])
        self.written(module.layer_idx)
        output = torch.nn.functional.scaled_dot_product_attention(
            query, *past, is_causal=self.length == 0, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None

    @torch.inference_mode()
    def step(self, tokens):
        """Takes a whole prompt or else one token, and returns the likeliest next."""
        transformers.AttentionInterface.register("kvlane_test", self.attend)
        self.model.set_attn_implementation("kvlane_test")
        positions = torch.arange(self.length, self.length + len(tokens))[None]
        output = self.model(
            torch.tensor([tokens]), position_ids=positions, use_cache=False, logits_to_keep=1
        )
        self.length += len(tokens)
        return int(output.logits[0, -1].argmax())

    def generate(self, token, count):
        tokens = [token]
        for _ in range(count):
            tokens.append(self.step(tokens[-1:]))
        return tokens[1:]
