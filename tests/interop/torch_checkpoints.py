"""The synthetic families as models of transformers, and checkpoints as PyTorch reads them."""

import safetensors.torch
import torch
import transformers

import kvlane
from checkpoints import BF16, make_config, make_weights
from reference import contents, expected_shard, real


def to_numpy(tensor):
    return (
        tensor.detach()
        .flatten()
        .view(torch.uint8)
        .numpy()
        .view(str(tensor.dtype)[6:])
        .reshape(tensor.shape)
    )


def read_files(folder):
    files = [safetensors.torch.load_file(file) for file in folder.glob("*.safetensors")]
    return {name: to_numpy(tensor) for file in files for name, tensor in file.items()}


def random_model(family, **changes):
    settings = make_config(family, pad_token_id=0, eos_token_id=1, bos_token_id=2, **changes)
    settings["dtype"] = settings.pop("torch_dtype")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**settings)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model


def assert_loads_to(folder, config, values):
    """Ranks hold their slices of those tensors, to the last bit of BF16. Returns rank 2 of 4."""
    values = {name: to_numpy(values[name]) for name in make_weights(config)}
    for rank, size in [(0, 1), (1, 2), (2, 4)]:
        shard = kvlane.load_shard(folder, tp_rank=rank, tp_size=size)
        found = contents(shard)
        for name, expected in expected_shard(config, values, rank, size).items():
            assert (real(found[name]).astype(BF16) == expected).all(), name
    return shard
