"""Nothing that only Linux has stops an import or a run. This imitates; it is not those systems."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import saliq

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="takes away what Linux has")


@pytest.mark.slow
@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_the_first_commands(tmp_path, system):
    paths = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = os.environ | {"PYTHONPATH": paths}
    if system == "win32":  # It has no compiler, and its pipes and files are not UTF-8.
        variables |= {"CC": str(tmp_path / "absent"), "PYTHONIOENCODING": "cp1252"}
        variables |= {"PYTHONWARNDEFAULTENCODING": "1"}
    command = [sys.executable, HERE / "pretending.py", system]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, timeout=900)
    said = done.stderr.decode(errors="replace")
    assert done.returncode == 0, said[-4000:]
    ours = str(Path(saliq.__file__).parent)
    assert [line for line in said.splitlines() if ours in line and "EncodingWarning" in line] == []
    assert ("slower PyTorch code is used" in said) == (system == "win32")
    assert (tmp_path / "结果/saliq-report.html").is_file()
