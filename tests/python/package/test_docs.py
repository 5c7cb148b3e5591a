import re
import subprocess

import pytest

from checkpoints import make_config, make_weights, write_folder
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def beside_a_model(tmp_path, monkeypatch):
    write_folder(tmp_path / "my-model", make_config(), make_weights(make_config()))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("beside_a_model")
def test_the_cpp_example_updates_a_shard():
    program = ROOT / "build/examples/load_weights_example"
    output = subprocess.check_output([program, "my-model", "my-model"], text=True, timeout=60)
    assert output.startswith("step-120: float8_e4m3fn [256, 256]")


@pytest.mark.usefixtures("beside_a_model")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_python_examples_run(page):
    """Each example ends with an assertion of its own."""
    for example in examples(page):
        assert "\nassert " in example
        exec(example, {})


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert set(PAGES[1:]) <= set(links)
    assert [link for link in links if not link.exists()] == []
