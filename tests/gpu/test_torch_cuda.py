"""PyTorch's CUDA tensors and streams. The GPU bundle runs it, with unittest alone."""

import json
import tempfile
import unittest
from pathlib import Path

import torch

import kvlane

SHAPE = (3, 2, 40, 16, 4, 64)  # Layer, K or V, block, token, head, dim.
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "vocab_size": 64,
    "dtype": "bfloat16",
}


def be_busy():
    """Keeps the current stream busy for about a third of a second."""
    torch.cuda._sleep(600_000_000)


def agent_on(pool, **options):
    return kvlane.Agent(kvlane.Cache([tuple(layer) for layer in pool], **options))


def random_weights():
    shapes = {"model.embed_tokens": (64, 256), "lm_head": (64, 256), "model.norm": (256,)}
    layer = {f"self_attn.{name}_proj": (256, 256) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (512, 256), "mlp.up_proj": (512, 256), "mlp.down_proj": (256, 512)}
    layer |= {"input_layernorm": (256,), "post_attention_layernorm": (256,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}


class TorchCuda(unittest.TestCase):
    def test_blocks_are_copied_in_the_current_stream(self):
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            wanted = torch.randn(SHAPE[2:], device="cuda").to(dtype)
            src, dst = torch.zeros_like(wanted), torch.zeros_like(wanted)
            hosts = [dst.cpu(), dst.cpu().pin_memory()]
            torch.cuda.synchronize()
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                be_busy()
                src.copy_(wanted)
                kvlane.insert_blocks_to_device(src, dst, [3, 1], [0, 7])
                assert not stream.query()
                for host in hosts:
                    kvlane.swap_out_blocks_to_host(dst, host, [7, 0], [1, 3])
                    assert host.float()[[1, 3]].equal(wanted.float()[[1, 3]].cpu())

    def test_a_captured_stream_is_refused(self):
        pool = torch.zeros(4, 4, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pool += 1
            try:
                kvlane.insert_blocks_to_device(pool, pool, [0], [1])
                message = ""
            except kvlane.Error as error:
                message = error.message
        assert "CUDA graph" in message

    def test_a_streamed_hand_off_converts_as_pytorch_does(self):
        wanted = torch.randn(SHAPE, device="cuda").bfloat16()
        src, blocks = torch.zeros_like(wanted), list(range(40))
        dst = torch.zeros_like(wanted, dtype=torch.float8_e4m3fn)
        torch.cuda.synchronize()
        with agent_on(src) as prefill, agent_on(dst, scales=[(0.25, 0.25)] * 3) as decode:
            offer = prefill.offer("request", blocks, 640, ready=False)
            pull = decode.pull(offer.ticket, blocks, 640)
            stream = torch.cuda.Stream()
            for layer in range(3):
                with torch.cuda.stream(stream):
                    be_busy()
                    src[layer].copy_(wanted[layer])
                    if layer == 0:
                        offer.mark_ready(layer=layer)
                        continue
                offer.mark_ready(layer=layer, after=stream if layer == 1 else stream.record_event())
            pull.wait_layer(0, 60)
            assert not stream.query()
            pull.wait(60)
        assert dst.view(torch.uint8).equal((wanted.float() * 4).to(dst.dtype).view(torch.uint8))

    def test_a_layer_never_waits_for_the_events_of_later_ones(self):
        src, dst = torch.ones(2, 64, 2, 4, 16, 4, 64, device="cuda")
        with agent_on(src) as prefill, agent_on(dst) as decode:
            offer = prefill.offer("request", [0, 1], 32, ready=False)
            pull = decode.pull(offer.ticket, [2, 3], 32)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                for layer in range(64):
                    if layer < 2:
                        be_busy()
                    offer.mark_ready(layer=layer, after=stream.record_event())
            pull.wait_layer(0, 60)
            assert not stream.query()
            pull.wait(60)

    def test_a_shard_on_the_gpu_is_shared_and_equals_the_hosts(self):
        owned = {}

        def allocate(name, dtype, shape):
            owned[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
            return owned[name]

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(CONFIG))
            host, *others = (
                kvlane.create_shard(folder, quantization="fp8_block", **where)
                for where in ({}, {"device": torch.device("cuda")}, {"allocate": allocate})
            )
        weights = random_weights()
        for shard in (host, *others):
            with shard.update("1") as update:
                for name, tensor in weights.items():
                    update.push(name, tensor if shard is host else tensor.cuda())
        for name, tensor in host.tensors.items():
            shared = torch.from_dlpack(others[0].tensors[name])
            assert (shared.data_ptr(), shared.is_cuda) == (others[0].tensors[name].data_ptr(), True)
            for ours in (shared, owned[name]):
                assert (
                    ours.view(torch.uint8).cpu().equal(torch.from_dlpack(tensor).view(torch.uint8))
                )
        assert others[0].tensors["model.layers.0.self_attn.k_scale"].tolist() == [1]


if __name__ == "__main__":
    unittest.main()
