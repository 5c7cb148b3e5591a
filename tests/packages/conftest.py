import re
from pathlib import Path

import pytest


@pytest.fixture
def readme_example():
    return re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S
    )[0]
