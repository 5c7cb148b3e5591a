"""PyTorch's CUDA tensors and streams. The GPU check runs each test by name, with unittest alone.

It runs those with "stream" in their names again with other numbers of hardware queues, and all
again with PyTorch's expandable segments.
"""

import json
import os
import sys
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


def check_overtaken(stream):
    """With one hardware queue, all work may wait for the stream. Then that is only reported."""
    if stream.query():
        print(json.dumps({"held_up_by_another_stream": True}))
        assert os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"


def refusal(call):
    try:
        call()
    except kvlane.Error as error:
        return error.message
    return "it was not refused"


def agent_on(pool, allow_direct=False, **options):
    cache = kvlane.Cache([tuple(layer) for layer in pool], **options)
    return kvlane.Agent(cache, allow_direct=allow_direct)


def random_weights():
    shapes = {"model.embed_tokens": (64, 256), "lm_head": (64, 256), "model.norm": (256,)}
    layer = {f"self_attn.{name}_proj": (256, 256) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (512, 256), "mlp.up_proj": (512, 256), "mlp.down_proj": (256, 512)}
    layer |= {"input_layernorm": (256,), "post_attention_layernorm": (256,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}


class TorchCuda(unittest.TestCase):
    def test_a_cache_is_mapped_if_it_can_be_exported(self):
        values = torch.randn(2, 2, 8, 4, 2, 8, device="cuda")
        allocated = torch.from_dlpack(kvlane.allocate(values.shape, values.dtype, device="cuda"))
        piecewise = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        for src, allowed, mapped in [
            (values, False, False),
            (values, True, not piecewise),
            (allocated.copy_(values), False, True),
        ]:
            dst = torch.zeros_like(values)
            with (
                agent_on(src, allow_direct=allowed) as prefill,
                agent_on(dst, allow_direct=allowed) as decode,
            ):
                pull = decode.pull(prefill.offer("r", range(8), 32).ticket, range(8), 32)
                pull.wait(30)
            assert pull.transport == ("mapped device memory" if mapped else "ucx device memory")
            assert dst.equal(values)

    def test_blocks_are_copied_in_the_current_stream(self):
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            wanted = torch.randn(SHAPE[2:], device="cuda").to(dtype)
            src, dst = torch.zeros_like(wanted), torch.zeros_like(wanted)
            hosts = [dst.cpu(), dst.cpu().pin_memory()]
            # A first call allocates, which may wait for the whole GPU.
            kvlane.insert_blocks_to_device(src, dst, [0], [0])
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
            message = refusal(lambda: kvlane.insert_blocks_to_device(pool, pool, [0], [1]))
        assert "CUDA graph" in message

    def test_a_generic_stream_or_event_is_waited_for(self):
        for as_event in (False, True):
            src, dst = torch.zeros(2, *SHAPE, device="cuda")
            torch.cuda.synchronize()
            with agent_on(src) as prefill, agent_on(dst) as decode:
                with torch.Stream(device="cuda") as stream:
                    be_busy()
                    src.fill_(1)
                event = torch.Event(device="cuda")
                event.record(stream)
                offer = prefill.offer("request", [3], 16, after=event if as_event else stream)
                del event
                decode.pull(offer.ticket, [5], 16).wait(60)
            assert (dst[:, :, 5] == 1).all()

    def test_a_hand_off_does_not_spoil_the_capture_of_another_stream(self):
        src, dst = torch.ones(SHAPE, device="cuda"), torch.zeros(SHAPE, device="cuda")
        counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        other = torch.cuda.Stream(priority=-1)  # From another pool than the capture's.
        torch.cuda.synchronize()
        with agent_on(src) as prefill, agent_on(dst) as decode, torch.cuda.graph(graph):
            counter += 1
            offer = prefill.offer("request", [3], 16, after=other)
            decode.pull(offer.ticket, [5], 16, after=other).wait(60)
        graph.replay()
        assert counter.item() == 1
        assert (dst[:, :, 5] == 1).all()

    def test_a_cache_of_many_mappings_is_handed_off(self):
        """An expandable segment is a reservation, into which pieces of 20 MiB are mapped."""
        src = torch.randn(2, 2, 2048, 16, 4, 64, device="cuda")
        dst, blocks = torch.zeros_like(src), torch.randperm(2048).tolist()
        wanted = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        assert {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()} == {wanted}
        with agent_on(src) as prefill, agent_on(dst) as decode:
            offer = prefill.offer("request", range(2048), 2048 * 16)
            decode.pull(offer.ticket, blocks, 2048 * 16).wait(60)
        assert dst[:, :, blocks].equal(src)

    def test_a_cache_that_has_been_freed_is_refused(self):
        pool = torch.zeros(SHAPE, device="cuda")
        with agent_on(pool) as agent:
            pool.untyped_storage().resize_(0)
            torch.cuda.empty_cache()
            assert "moved or freed" in refusal(lambda: agent.offer("request", [0], 16))
        assert "resized to 0" in refusal(lambda: kvlane.Cache([(pool,)]))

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
            check_overtaken(stream)
            pull.wait(60)
        assert dst.view(torch.uint8).equal((wanted.float() * 4).to(dst.dtype).view(torch.uint8))

    def test_a_layer_never_waits_for_the_events_of_later_ones_in_their_stream(self):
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
            check_overtaken(stream)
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


def setUpModule():
    torch.cuda._sleep(1)  # Loading a kernel may wait for the whole GPU.


if __name__ == "__main__":
    if sys.argv[1:] == ["--list"]:
        names = unittest.defaultTestLoader.getTestCaseNames(TorchCuda)
        print(*(f"TorchCuda.{name}" for name in names), sep="\n")
    else:
        unittest.main()
