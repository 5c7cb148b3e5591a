"""Writes an update into a worker's model: in place by vLLM's load plan, or else by its loader."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from .._engine.checkpoint import Form
from .._engine.incoming import BATCH_BYTES, Incoming, Region
from ._scheduling import logger

_HAS_PLANS = hasattr(reload, "plan_loads")  # From vLLM 0.35 on.
_BATCH_TENSORS = 4096


class Reload:
    def __init__(self, model: torch.nn.Module, config: ModelConfig, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device
        self._planned: dict[str, Form] = {}
        self._plan: Any = None
        # Layer by layer, vLLM stops at a loader without a name, such as MiniMax-M2's norms have.
        for parameter in model.parameters():
            if isinstance(loader := getattr(parameter, "weight_loader", None), functools.partial):
                vars(loader).setdefault("__name__", "weight_loader")

    def write(self, incoming: Incoming, is_previous: bool) -> None:
        """After a failure the model must not run, until this has succeeded."""
        with torch.no_grad(), self._reloading():
            direct = self._find_direct(incoming)
            self._write_direct(incoming, direct, is_previous)
            done = {*direct, *map(incoming.scale_of, direct)}
            if rest := [name for name in incoming.forms if name not in done]:
                self._model.load_weights(incoming.whole_tensors(rest, BATCH_BYTES))

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[None]:
        (reload.start_reload if _HAS_PLANS else reload.initialize_layerwise_reload)(self._model)
        try:
            yield
            if _HAS_PLANS:
                reload.finish_reload(self._model, self._config, self._device)
            else:
                reload.finalize_layerwise_reload(self._model, self._config)
        except BaseException:
            self._forget_buffered()
            raise
        if self._device.type == "cpu":
            self._refresh_tied_heads()

    def _refresh_tied_heads(self) -> None:
        """Layer by layer, vLLM skips them, and on the CPU a head computes with a packed copy."""
        for head in self._model.modules():
            is_head = isinstance(head, ParallelLMHead)
            if is_head and type(head.quant_method) is UnquantizedEmbeddingMethod:
                head.quant_method.process_weights_after_loading(head)

    def _forget_buffered(self) -> None:
        """vLLM would count a layer's buffered tensors towards the next update, and so mix them."""
        waiting = [x for x in map(get_layerwise_info, self._model.modules()) if x.can_load()]
        for layer in waiting:
            layer.loaded_weights.clear()
            layer.load_numel = 0
        if waiting:
            reload.finalize_layerwise_reload(self._model, self._config)

    def _find_direct(self, incoming: Incoming) -> list[str]:
        """The weights whose loaders only copy boxes."""
        if _HAS_PLANS and self._planned != incoming.forms:
            self._planned, self._plan = incoming.forms, None
            forms = incoming.forms.items()
            described = [ParamMeta(name, getattr(torch, x), shape) for name, (x, shape) in forms]
            try:
                self._plan = reload.plan_loads(self._model, described)
            except RuntimeError as error:
                logger.info("kvlane gives this worker whole tensors: %s", error)
        if self._plan is None:
            return []
        return [
            name
            for name in incoming.weights
            if all(self._plan.get_dest(x) is not None for x in (name, incoming.scale_of(name)) if x)
        ]

    def _write_direct(self, incoming: Incoming, names: list[str], is_previous: bool) -> None:
        regions: dict[str, list[Region]] = {}
        detours = []  # For destinations of another dtype or shape than their boxes.
        previous = set(names if is_previous else ())
        held = 0
        for name in names:
            dtype = getattr(torch, incoming.forms[name][0])
            for box, live in self._plan.get_dest(name):
                out, shape = live, tuple(end - first for first, end in box)
                if (live.dtype, live.shape) != (dtype, shape):
                    out = torch.empty(shape, dtype=dtype, device="cpu")
                    detours.append((live, out))
                    previous.discard(name)
                    held += out.nbytes
                regions.setdefault(name, []).append((tuple(first for first, _ in box), out))
            for write in self._plan.entries[name].writes:
                parameter = ".".join(filter(None, (write.module, write.tensor)))
                reload.direct.mark_loaded(self._model, parameter)
            if held >= BATCH_BYTES or len(regions) >= _BATCH_TENSORS or name == names[-1]:
                scales = incoming.read(regions, previous)
                reload.load_planned(self._model, self._plan, scales.items())
                for live, out in detours:
                    live.copy_(out.view(live.shape))
                regions, detours, held = {}, [], 0
