"""A source with INT4 experts reads as compressed-tensors itself unpacks it."""

from pathlib import Path

import pytest
from consumers.engines import run
from consumers.families import save_family
from source.test_fp8 import assert_reads_as

pytestmark = pytest.mark.consumers


@pytest.mark.parametrize("grid", ["symmetric", "asymmetric"])
def test_kimi_k2s_layout(tmp_path, grid):
    folders = [save_family(tmp_path / "float", "deepseek_v3"), tmp_path / "int4", tmp_path / "back"]
    run("compressed-tensors", "python", Path(__file__).with_name("pack_experts.py"), *folders, grid)
    assert_reads_as(*folders[1:])
