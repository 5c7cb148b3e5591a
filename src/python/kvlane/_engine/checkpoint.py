"""The checkpoint that a server started from. An update must give its loader the same tensors."""

import importlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import Error
from .._reading import Quantization
from .places import Places

Shape = tuple[int, ...]
Form = tuple[str, Shape]  # A dtype's name, and a shape.

FP8 = "float8_e4m3fn"
E8M0 = ("uint8", "float8_e8m0fnu")
_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": FP8,
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
}
_MX_GROUP = (1, 32)


class _Stored(NamedTuple):
    file: Path
    first: int
    bytes: int


def block_of(quantization: Quantization, rows: int, columns: int) -> tuple[int, int]:
    """What one scale covers, in a matrix of that size."""
    whole = {"tensor": (rows, columns), "channel": (1, columns)}
    return whole.get(quantization.granularity, quantization.block)


def grid_of(quantization: Quantization, rows: int, columns: int) -> tuple[int, int]:
    down, across = block_of(quantization, rows, columns)
    return -(-rows // down), -(-columns // across)


def _list_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    return sorted(folder.glob("*.safetensors"))


def find_folder(model: str, revision: str | None, cache: str | None) -> str:
    """Of an engine's model, which is a folder or has been downloaded from Hugging Face."""
    if Path(model).is_dir():
        return model
    download = importlib.import_module("huggingface_hub").snapshot_download
    return str(download(model, revision=revision, cache_dir=cache, local_files_only=True))


class Checkpoint:
    """Only the config and the files' headers are read. The engine has checked those already."""

    def __init__(self, folder: str | Path, config: dict[str, Any] | None = None) -> None:
        """`config` is the model's as the engine has it, and by default the folder's."""
        self.folder = Path(folder)
        self.forms: dict[str, Form] = {}
        self._stored: dict[str, _Stored] = {}
        self._read: dict[str, bytes] = {}
        try:
            config = config or json.loads((self.folder / "config.json").read_bytes())
            for file in _list_files(self.folder):
                self._read_header(file)
        except (OSError, ValueError, KeyError) as error:
            raise Error("io", f"{folder}: can't read the served checkpoint: {error!r}") from error
        if not self.forms:
            raise Error(
                "unsupported",
                f"{folder} has no safetensors files, whose headers say which tensors an update "
                "needs; serve a checkpoint that has them",
            )
        self.config: dict[str, Any] = config | (config.get("text_config") or {})
        self.places = Places(self.folder)

    def _read_header(self, file: Path) -> None:
        with file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(min(length, file.stat().st_size)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            first, end = entry["data_offsets"]
            self.forms[name] = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
            self._stored[name] = _Stored(file, 8 + length + first, end - first)

    def read(self, name: str) -> bytes:
        """A small tensor's bytes. They are kept, since the files may go."""
        if name not in self._read:
            file, first, count = self._stored[name]
            try:
                with file.open("rb") as opened:
                    opened.seek(first)
                    self._read[name] = opened.read(count)
            except OSError as error:
                raise Error(
                    "io", f"can't read {name!r} of the served checkpoint: {error}"
                ) from None
        return self._read[name]

    def scale_of(self, name: str) -> str:
        """The name of an FP8 weight's scales."""
        endings = ("_scale", "_scale_inv", "_weight_scale")
        for scale in (*(name + ending for ending in endings), name[: -len("weight")] + "scale"):
            if scale in self.forms:
                return scale
        raise Error("unsupported", f"{self.folder}: {name!r} is FP8, but has no scale")

    def _schemes(self, are_codes: bool) -> Iterator[Quantization]:
        """Those that the config names come first, since a small matrix may fit several."""
        section = self.config.get("quantization_config") or {}
        groups = [each.get("weights") or {} for each in section.get("config_groups", {}).values()]
        blocks = [section.get("weight_block_size"), *(x.get("block_structure") for x in groups)]
        rounded = are_codes or section.get("scale_fmt") == "ue8m0"
        for block in map(tuple, filter(None, blocks)):
            if block != _MX_GROUP:
                yield Quantization("block", block, rounded)
        if are_codes or list(_MX_GROUP) in blocks:
            yield Quantization("group", _MX_GROUP, True)
        for granularity in ("tensor", "channel", "block"):
            yield Quantization(granularity, power_of_two=rounded)

    def quantization_of(self, name: str, rows: int, columns: int) -> Quantization:
        """Of an FP8 tensor that is one such matrix, or a stack of them."""
        dtype, shape = self.forms[self.scale_of(name)]
        matrices = math.prod(self.forms[name][1][:-2])
        for scheme in self._schemes(dtype in E8M0):
            if math.prod(shape) == matrices * math.prod(grid_of(scheme, rows, columns)):
                return scheme
        raise Error(
            "unsupported",
            f"{self.folder}: the scales of {name!r} have shape {list(shape)}, which fits no FP8 "
            f"scheme that kvlane knows for a matrix of {rows}x{columns}",
        )
