"""Which rows of which offered tensor make each tensor of the served checkpoint.

A trainer and a checkpoint may name, fuse and stack the same matrices differently. So the tensors of
both are sorted into modules, as engines fuse them, and each module's rows are laid end to end.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .._errors import Error
from .checkpoint import Checkpoint, Form, Shape

_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embeddings?|word_embeddings|wte)\.weight")
_DOWN = re.compile(r"\.(down_proj|w2)[._]")
_HEAD = "lm_head.weight"

Module = tuple[str, int | None]  # With its expert.


class Rows(NamedTuple):
    """Some of a module's rows, where a tensor has them."""

    tensor: str
    expert: int | None  # Its index, if the tensor is a stack.
    transposed: bool  # The stack is [experts, columns, rows].
    first: int
    shape: Shape


_Modules = dict[Module, dict[int, Rows]]


class Part(NamedTuple):
    served: Rows
    offered: Rows


def _are_transposed(stacks: Mapping[str, Shape], hidden: object) -> bool:
    """Of a layer's two stacks at most one has square matrices, and the other tells how both lie."""
    return any(
        shape[1] != shape[2] and shape[2 if _DOWN.search(module) else 1] == hidden
        for module, shape in stacks.items()
    )


def _split(whole: Rows, counts: Sequence[int]) -> list[Rows]:
    """Into runs of so many rows, if those add up."""
    if len(counts) < 2 or whole.shape[:1] != (sum(counts),):
        return [whole]
    firsts = itertools.accumulate(counts, initial=whole.first)
    return [
        whole._replace(first=first, shape=(count, *whole.shape[1:]))
        for first, count in zip(firsts, counts, strict=False)
    ]


def _sort(forms: Mapping[str, Form], checkpoint: Checkpoint) -> _Modules:
    """Each module's tensors, by the first member that they hold."""
    places = {name: checkpoint.places.find(name, shape) for name, (_, shape) in forms.items()}
    stacks = {x.tensor: forms[name][1] for name, x in places.items() if x.is_stack}
    transposed = _are_transposed(stacks, checkpoint.config.get("hidden_size"))
    modules: _Modules = defaultdict(dict)
    for name, place in places.items():
        shape = forms[name][1]
        pieces = {place.expert: Rows(name, None, False, 0, shape)}
        if place.is_stack:
            matrix = shape[:0:-1] if transposed else shape[1:]
            pieces = {i: Rows(name, i, transposed, 0, matrix) for i in range(shape[0])}
        for expert, whole in pieces.items():
            for member, rows in enumerate(_split(whole, place.rows), place.member):
                if (other := modules[place.tensor, expert].setdefault(member, rows)) is not rows:
                    raise Error("mismatch", f"{name!r} and {other.tensor!r} are the same weights")
    return modules


def _tie(
    served: _Modules, offered: _Modules, is_declared: bool, look_alike: Callable[[str, str], bool]
) -> None:
    """Either side may have a tied matrix as the embedding, as the head, or as both."""
    embeddings = [key for key in served | offered if _EMBEDDING.fullmatch(key[0])]
    if not embeddings:
        return
    ends = min(embeddings, key=lambda key: len(key[0])), (_HEAD, None)
    given = [offered[end] for end in ends if end in offered]
    if not given or (all(end in served for end in ends) and not is_declared):
        return
    for end in ends:
        if end in served:
            offered.setdefault(end, given[0])
        elif offered.pop(end, None) and len(given) == 2:
            embedding, head = (each[0].tensor for each in given)
            if not look_alike(embedding, head):
                raise Error(
                    "mismatch",
                    f"{head!r} differs from {embedding!r}, but the served checkpoint ties them",
                )


def _missing(rows: Rows, unknown: list[str]) -> Error:
    hint = f"; the trainer offers {unknown[0]!r}, which that checkpoint lacks" if unknown else ""
    return Error("mismatch", f"{rows.tensor!r} of the served checkpoint is not offered{hint}")


def _differ(*sides: dict[int, Rows]) -> Error:
    served, offered = (
        " and ".join(f"{rows.tensor!r} {list(rows.shape)}" for _, rows in sorted(side.items()))
        for side in sides
    )
    return Error(
        "mismatch", f"the served checkpoint has {served}, but the trainer offers {offered}"
    )


def _join(served: dict[int, Rows], offered: dict[int, Rows]) -> list[Part]:
    ours, theirs = ([side[member] for member in sorted(side)] for side in (served, offered))
    # A fused tensor's members may be known only from the other side.
    if list(served) == [0] and 0 in offered:
        ours = _split(ours[0], [sum(rows.shape[:1]) for rows in theirs])
    elif list(offered) == [0] and 0 in served:
        theirs = _split(theirs[0], [sum(rows.shape[:1]) for rows in ours])
    elif served.keys() != offered.keys():
        raise _differ(served, offered)
    if [rows.shape for rows in ours] != [rows.shape for rows in theirs]:
        raise _differ(served, offered)
    return list(map(Part, ours, theirs))


def match(
    served_forms: Mapping[str, Form],
    offered_forms: Mapping[str, Form],
    checkpoint: Checkpoint,
    look_alike: Callable[[str, str], bool],
) -> list[list[Part]]:
    """The parts of each module. It refuses a missing or unknown tensor, and a wrong shape."""
    served, offered = (_sort(forms, checkpoint) for forms in (served_forms, offered_forms))
    _tie(served, offered, bool(checkpoint.config.get("tie_word_embeddings")), look_alike)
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
