"""The public Python API is frozen: stored/python-api.txt may gain names, and must lose none."""

import dataclasses
import inspect
import re
import typing

import kvlane
from kvlane._errors import Kind
from kvlane._loading import _OPTIONS
from support import ROOT

MADE_BY_KVLANE = (kvlane.Handle, kvlane.Shard, kvlane.Tensor, kvlane.Update)
PROTOCOLS = {"__array__", "__dlpack__", "__dlpack_device__", "__enter__"}


def parameters(function):
    """Without annotations, which each version of Python prints in its own way."""
    empty = inspect.Parameter.empty
    bare = [p.replace(annotation=empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def describe(name):
    value = getattr(kvlane, name)
    is_class = inspect.isclass(value)
    yield name if is_class and issubclass(value, MADE_BY_KVLANE) else name + parameters(value)
    if not is_class:
        return
    if value.__base__ is not object:
        yield f"{name} extends {value.__base__.__name__}"
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    for key in sorted(vars(value).keys() - {field.name for field in fields}):
        if not key.startswith("_") or key in PROTOCOLS:
            member = getattr(value, key)
            yield f"{name}.{key}{parameters(member) if callable(member) else ''}"


def surface():
    for name in kvlane.__all__:
        yield from describe(name)
    yield from (f"Error.{name}" for name in vars(kvlane.Error("io", "")))
    yield from (f"Error.kind: {kind}" for kind in typing.get_args(Kind))
    yield from (f"**options: {name}" for name in _OPTIONS)


def test_the_api_is_the_stored_one():
    assert list(surface()) == (ROOT / "tests/python/stored/python-api.txt").read_text().splitlines()
    # The connector is there only once it has been imported.
    assert {name for name in vars(kvlane) if name[0] != "_"} - {"vllm"} == set(kvlane.__all__)


def test_the_docs_have_every_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", pages))))
    lines = (re.sub(r"=[^,)]*| extends .*", "", line) for line in surface() if ".__" not in line)
    assert set(re.findall(r"\w+", " ".join(lines))) - documented <= {"self"}


def test_the_agents_signature_has_every_option_of_the_table_with_its_default():
    defaults = kvlane._core.Agent.defaults()
    _cache, *options, _device = inspect.signature(kvlane.Agent).parameters.values()
    assert {option.name for option in options} == set(defaults)
    for option in options:
        assert (option.default or None) == (defaults[option.name] or None), option.name
