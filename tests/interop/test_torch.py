"""PyTorch's tensors, through the installed package."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvlane

DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_byte_survives_both_ways_between_a_stack_and_a_tuple(dtype):
    codes = torch.arange(2 * 4 * 256).to(torch.uint8).reshape(2, 4, 8, 32)
    codes += torch.arange(8, dtype=torch.uint8).reshape(2, 4, 1, 1)
    host = codes.clone().view(dtype)
    device = torch.zeros((8, 6, 2, 32), dtype=torch.uint8)
    k, v = device.view(dtype).permute(2, 1, 0, 3)

    kvlane.insert_blocks_to_device(host, (k, v), torch.tensor([3, 0]), torch.tensor([1, 5]))
    assert torch.equal(device.permute(2, 1, 0, 3)[:, [1, 5]], codes[:, [3, 0]])
    assert not device[:, [0, 2, 3, 4]].any()
    kvlane.swap_out_blocks_to_host((k, v), host, [1, 5], [1, 2])
    assert torch.equal(host.view(torch.uint8), codes[:, [0, 3, 0, 3]])
    assert host.dtype == k.dtype == v.dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_allocation_is_a_tensor_that_peers_map(dtype):
    cache = torch.from_dlpack(kvlane.allocate((2, 4, 2, 8), dtype))
    cache[0].view(torch.uint8).fill_(3)
    with kvlane.Agent(kvlane.Cache([(cache,)])) as agent:
        pull = agent.pull(agent.offer("r", [0], 4).ticket, [1], 4)
        pull.wait(60)
    assert (cache.dtype, pull.transport) == (dtype, "mapped memory")
    assert (cache.view(torch.uint8) == 3).all()


def test_parameters_and_inference_tensors_are_shared_too():
    with torch.inference_mode():
        dst = torch.zeros(2, 2)
    kvlane.insert_blocks_to_device(torch.nn.Parameter(torch.ones(2, 2)), dst, [0], [1])
    assert dst.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: torch.zeros(2, 2, device="meta"), "unsupported", "device meta"),
        (lambda: torch.zeros(2, 2, dtype=torch.int8), "unsupported", '"int8"'),
        (lambda: torch.zeros(2, 2, dtype=torch.bfloat16), "invalid_argument", "bfloat16 in the"),
        (lambda: torch.zeros(2, 2, dtype=torch.cfloat).conj().imag, "unsupported", "negated"),
        (lambda: torch.zeros(2).expand(2, 2), "invalid_argument", "overlap"),
        (lambda: torch.zeros(2, 2).to_sparse(), "invalid_argument", "can't share"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(make, kind, words):
    with pytest.raises(kvlane.Error, match=words) as caught:
        kvlane.insert_blocks_to_device(torch.ones(2, 2), make(), [0], [0])
    assert caught.value.kind == kind


def test_the_installed_package_is_typed_and_imports_neither_torch_nor_numpy():
    package = Path(kvlane.__file__).parent
    assert "site-packages" in package.parts
    assert {"py.typed", "_core.pyi"} <= {file.name for file in package.iterdir()}
    code = "import kvlane, sys; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
