"""Which rows of which offered tensor make each tensor of the served checkpoint.

A trainer and a checkpoint may name, fuse and stack the same matrices differently. So the tensors of
both are sorted into modules, as engines fuse them, and each module's rows are laid end to end.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import Error
from .checkpoint import Form, Shape

# Each fused module's members, in order.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}
_MEMBERS = {name: (fused, i) for fused, names in _FUSED.items() for i, name in enumerate(names)}
_SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PREFIXES = re.compile(r"((model|language_model|transformer|backbone)\.)*")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_STACK = re.compile(r"(.*\.experts\.(?:gate_up|gate|up|down)_proj)(?:\.weight)?")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embeddings?|word_embeddings|wte)\.weight")
_HEAD = "lm_head.weight"

Module = tuple[str, int | None]  # With its expert.


class Rows(NamedTuple):
    """Some of a module's rows, where a tensor has them."""

    tensor: str
    expert: int | None  # Its index, if the tensor is a stack.
    transposed: bool  # The stack is [experts, columns, rows].
    first: int
    shape: Shape


class Part(NamedTuple):
    served: Rows
    offered: Rows


def plain_name(name: str) -> str:
    words = _PREFIXES.sub("", name, count=1).split(".")
    return ".".join(_SYNONYMS.get(word, word) for word in words)


def _are_stacks_transposed(stacks: Mapping[str, Shape], hidden: object) -> bool:
    """Of a layer's two stacks at most one has square matrices, and the other tells how both lie."""
    return any(
        shape[1] != shape[2] and shape[2 if ".down_proj" in name else 1] == hidden
        for name, shape in stacks.items()
    )


def _sort(forms: Mapping[str, Form], hidden: object) -> dict[Module, dict[int, Rows]]:
    """Each module's tensors, by the first member that they hold."""
    plain = {name: plain_name(name) for name in forms}
    stacks = {
        name: match[1]
        for name, (_, shape) in forms.items()
        if len(shape) == 3 and (match := _STACK.fullmatch(plain[name]))
    }
    transposed = _are_stacks_transposed({key: forms[n][1] for n, key in stacks.items()}, hidden)
    modules: dict[Module, dict[int, Rows]] = defaultdict(dict)
    for name, (_, shape) in forms.items():
        pieces: dict[int | None, Rows]
        if name in stacks:
            key, matrix = stacks[name] + ".weight", shape[:0:-1] if transposed else shape[1:]
            pieces = {i: Rows(name, i, transposed, 0, matrix) for i in range(shape[0])}
        else:
            key, expert = _EXPERT.sub("", plain[name]), _EXPERT.search(plain[name])
            pieces = {int(expert[1]) if expert else None: Rows(name, None, False, 0, shape)}
        words, member = key.split("."), 0
        if shape and len(words) > 1 and words[-2] in _MEMBERS:
            words[-2], member = _MEMBERS[words[-2]]
        for number, rows in pieces.items():
            if (other := modules[".".join(words), number].setdefault(member, rows)) is not rows:
                raise Error("mismatch", f"{name!r} and {other.tensor!r} are the same weights")
    return modules


def _tie(served: dict[Module, Any], offered: dict[Module, Any], config: Mapping[str, Any]) -> None:
    """Either side may have a tied matrix as the embedding, as the head, or as both."""
    embeddings = [key for key in served | offered if _EMBEDDING.fullmatch(key[0])]
    if not embeddings:
        return
    ends = min(embeddings, key=lambda key: len(key[0])), (_HEAD, None)
    if all(end in served for end in ends) and not config.get("tie_word_embeddings"):
        return
    given = [offered.pop(end) for end in ends if end in offered]
    if given:
        offered |= {end: given[0] for end in ends if end in served}


def _missing(rows: Rows, unknown: list[str]) -> Error:
    hint = f"; the trainer offers {unknown[0]!r}, which that checkpoint lacks" if unknown else ""
    return Error("mismatch", f"{rows.tensor!r} of the served checkpoint is not offered{hint}")


def _describe(side: dict[int, Rows]) -> str:
    return " and ".join(f"{rows.tensor!r} {list(rows.shape)}" for _, rows in sorted(side.items()))


def _lay_out(side: dict[int, Rows]) -> tuple[dict[int, int], int]:
    """The module's row at which each member begins, and the number of its rows."""
    starts, end = {}, 0
    for member, rows in sorted(side.items()):
        starts[member], end = end, end + sum(rows.shape[:1])
    return starts, end


def _join(served: dict[int, Rows], offered: dict[int, Rows]) -> list[Part]:
    (ours, end), (theirs, their_end) = _lay_out(served), _lay_out(offered)
    tails = {(len(rows.shape), rows.shape[1:]) for rows in (*served.values(), *offered.values())}
    if len(served) == len(offered) and all(
        member in offered and offered[member].shape == rows.shape for member, rows in served.items()
    ):
        return [Part(rows, offered[member]) for member, rows in sorted(served.items())]
    is_one_fused = [0] in (list(served), list(offered)) and len(served) != len(offered)
    if not is_one_fused or end != their_end or len(tails) > 1:
        raise Error(
            "mismatch",
            f"the served checkpoint has {_describe(served)}, but the trainer offers "
            f"{_describe(offered)}",
        )
    if len(served) == 1:
        whole = served[0]
        return [
            Part(whole._replace(first=first, shape=offered[member].shape), offered[member])
            for member, first in theirs.items()
        ]
    return [
        Part(served[member], offered[0]._replace(first=first, shape=served[member].shape))
        for member, first in ours.items()
    ]


def match(
    served_forms: Mapping[str, Form], offered_forms: Mapping[str, Form], config: Mapping[str, Any]
) -> list[list[Part]]:
    """The parts of each module. It refuses a missing or unknown tensor, and a wrong shape."""
    served, offered = (_sort(x, config.get("hidden_size")) for x in (served_forms, offered_forms))
    _tie(served, offered, config)
    unknown = [
        rows.tensor for key in offered if key not in served for rows in offered[key].values()
    ]
    for key, members in served.items():
        if key not in offered:
            raise _missing(members[min(members)], unknown)
    if unknown:
        raise Error(
            "mismatch",
            f"{unknown[0]!r} is offered, but the served checkpoint has no such tensor; leave it "
            "out, or if it is an adapter's, merge the adapter",
        )
    return [_join(members, offered[key]) for key, members in served.items()]
