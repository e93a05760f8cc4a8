"""Checks from wheels' metadata that saliq and all its extras can be installed on other systems.

pip takes `--platform`, but judges each requirement's marker by the machine that it runs on. So it
is asked for one level of requirements at a time.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

PYTHON = "3.11"
SYSTEMS = {
    "macosx_14_0_arm64": ("posix", "darwin", "Darwin", "arm64"),
    "win_amd64": ("nt", "win32", "Windows", "AMD64"),
}
MARKERS = ("os_name", "sys_platform", "platform_system", "platform_machine")
# lm-eval needs these, which come as source. Their wheels count only if they are pure Python.
BUILT_HERE = ("rouge-score", "sqlitedict", "word2number")


def pip(*arguments: object) -> str:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def newest_wheels(wanted: list[str], platform: str, scratch: str) -> dict[str, dict]:
    """The metadata of each, by its name."""
    dry = ("--dry-run", "--report", "-", "--no-deps", "--ignore-installed", "--target", scratch)
    target = ("--only-binary", ":all:", "--platform", platform, "--python-version", PYTHON)
    report = json.loads(pip("install", *dry, *target, "--find-links", scratch, *wanted))
    return {canonicalize_name(e["metadata"]["name"]): e["metadata"] for e in report["install"]}


def needs(chosen: dict[str, dict], platform: str) -> dict[str, SpecifierSet]:
    """What saliq asks for, and all that the `chosen` wheels among those do."""
    system = dict(zip(MARKERS, SYSTEMS[platform], strict=True))
    system |= {"python_version": PYTHON, "python_full_version": f"{PYTHON}.0"}
    bounds: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
    waiting, seen = [("saliq", ""), ("saliq", "all")], set()
    while waiting:
        name, extra = asked = waiting.pop()
        if asked in seen or name not in chosen:
            continue
        seen.add(asked)
        for each in map(Requirement, chosen[name].get("requires_dist", ())):
            if each.marker is None or each.marker.evaluate(system | {"extra": extra}):
                bounds[other := canonicalize_name(each.name)] &= each.specifier
                waiting += [(other, more) for more in ("", *each.extras)]
    return bounds


def resolve(wheel: Path, platform: str, scratch: str) -> dict[str, str]:
    chosen, known = newest_wheels([str(wheel)], platform, scratch), defaultdict(SpecifierSet)
    while True:
        bounds = needs(chosen, platform)
        unmet = [n for n in bounds if n not in chosen or chosen[n]["version"] not in bounds[n]]
        if not unmet:
            return {name: chosen[name]["version"] for name in bounds}
        for name in unmet:  # Bounds only narrow, so this ends.
            known[name] &= bounds[name]
        chosen |= newest_wheels([f"{name}{known[name]}" for name in unmet], platform, scratch)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pip("wheel", "--no-deps", "--wheel-dir", scratch, Path(__file__).parents[1], *BUILT_HERE)
        wheel = next(Path(scratch).glob("saliq-*.whl"))
        for platform in SYSTEMS:
            versions = resolve(wheel, platform, scratch)
            print(f"{platform}: {len(versions)} wheels fit, with torch {versions['torch']}.")


if __name__ == "__main__":
    main()
