"""Makes an environment with every dependency at the floor that pyproject.toml states.

Run it with the development environment's Python. What the floors leave open, such as pytest, is
borrowed from that environment, which is not changed.
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[1] / "pyproject.toml"
# The build of torch's floor on PyPI brings gigabytes of CUDA libraries.
BORROWED = {"torch"}
NOT_FOR_USERS = {"dev"}


def floors() -> dict[str, str]:
    settings = tomllib.loads(PROJECT.read_text(encoding="utf-8"))["project"]
    lines = list(settings["dependencies"])
    for extra, more in settings["optional-dependencies"].items():
        if extra not in NOT_FOR_USERS:
            lines += more
    found = {}
    for requirement in map(Requirement, lines):
        if requirement.name == settings["name"]:
            continue
        bounds = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        if not bounds:
            sys.exit(f"{PROJECT.name} gives {requirement.name} no floor. Add one with >=.")
        found[requirement.name] = bounds[0]
    return found


def make_environment(folder: Path) -> None:
    pins = [f"{name}=={floor}" for name, floor in floors().items() if name not in BORROWED]
    venv.create(folder, clear=True, symlinks=True)
    own = sysconfig.get_path("purelib", "venv", {"base": folder})
    borrowed = sysconfig.get_path("purelib")
    Path(own, "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})\n", "utf-8")
    # pip refuses floors that conflict, and never removes a package from another environment.
    install = ["install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    command = [folder / "bin" / "python", "-m", "pip", *install, "--no-warn-conflicts", *pins]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    make_environment(Path(sys.argv[1]))
