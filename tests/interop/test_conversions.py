"""All 65,536 inputs, on every instruction set that this CPU has."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch

from support import ROOT


@pytest.mark.parametrize(("multiplier", "divisor"), [(1, 1), (415.5, 1), (1, 0.00240653), (3, 7)])
def test_conversions_equal_pytorchs_and_ml_dtypes(tmp_path, multiplier, divisor):
    program = ROOT / "build/tests/convert_tables"
    subprocess.run([program, tmp_path, str(multiplier), str(divisor)], check=True, timeout=60)
    tables = list(tmp_path.iterdir())
    assert len(tables) >= 2 * 2 * 7
    for table in tables:
        _, source, target = table.name.split("-")
        most = np.float32(ml_dtypes.finfo(target).max)
        with np.errstate(all="ignore"):
            values = np.arange(1 << 16, dtype=np.uint16).view(source).astype(np.float32)
            scaled = np.clip(values * np.float32(multiplier) / np.float32(divisor), -most, most)
            by_ml_dtypes = scaled.astype(target)
        by_torch = torch.from_numpy(scaled).to(getattr(torch, target)).view(torch.uint8).numpy()
        found, numbers = np.fromfile(table, target), ~np.isnan(values)
        assert np.isnan(found[~numbers].astype(np.float32)).all(), table.name
        for expected in (by_ml_dtypes, by_torch.view(target)):
            same = found[numbers].tobytes() == expected[numbers].tobytes()
            assert same, table.name
