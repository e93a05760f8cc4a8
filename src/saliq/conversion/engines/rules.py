"""A checkpoint before an engine, and the rules that both engines share."""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from saliq.checkpoint.legacy_falcon import is_legacy_falcon
from saliq.conversion.contents import Contents
from saliq.conversion.layer_map import LayerMap
from saliq.conversion.tensors import natural_order
from saliq.core.errors import ModelError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE
from saliq.formats.format import Declared, Dialect, Format
from saliq.formats.name_patterns import MOST_PATTERNS
from saliq.formats.registry import AWQ, COMPRESSED_TENSORS, DENSE
from saliq.schemes.base import Scheme


@dataclass(frozen=True)
class Finding:
    """`fatal` if the engine refuses the checkpoint or computes something else."""

    problem: str
    fix: str | None = None
    fatal: bool = True
    needs_gpu: bool = False  # It runs, but not on a CPU.
    is_silent: bool = False  # It computes something else, and nothing in a file can make it stop.

    def said_of(self, engine: str) -> str:
        """The problem, to go on a sentence that has not named the engine."""
        if self.problem.startswith("It "):
            return engine + self.problem.removeprefix("It")
        return f"{engine} cannot run it. {self.problem}"


def some(names: Iterable[str]) -> str:
    ordered = sorted(names, key=natural_order)
    return ordered[0] + (f" and {len(ordered) - 1} more" if len(ordered) > 1 else "")


@dataclass
class EngineCheck:
    packed: Contents
    layer_map: LayerMap
    engine: str

    @property
    def entry(self) -> dict[str, Any]:
        return self.packed.location.entry if self.packed.declared else {}

    @property
    def format(self) -> Format:
        return self.packed.format

    @property
    def declared(self) -> Declared:
        """Only where there is an `entry`."""
        declared = self.packed.declared
        assert declared is not None
        if len(declared.skipped) > MOST_PATTERNS:
            raise ModelError(f"The configuration skips more than {MOST_PATTERNS:,} names.")
        return declared

    @property
    def default_format(self) -> Format:
        return self.packed.usual_format

    @cached_property
    def config_file(self) -> dict[str, Any]:
        """As the engine finds it. saliq reads a legacy Falcon's as today's, and drops a stop."""
        packed = self.packed
        return read_json(packed.folder / CONFIG_FILE) if packed.is_written else {}

    @property
    def is_legacy_falcon(self) -> bool:
        return is_legacy_falcon(self.config_file)

    def convert(self, format: Format | None = None) -> str:
        """The command that writes a sound copy, by default in its own format if both read it."""
        location = self.packed.location
        source = location.file or location.root
        format = format or (self.format if self.format.vllm.loads else AWQ)
        is_vllm = self.engine == "vllm"
        # A leading dash would read as an option.
        given = f"./{source}" if str(source).startswith("-") else str(source)
        place = source.resolve()
        name = place.stem if location.file else place.name
        beside = location.root.resolve() if place.parent == location.root.resolve() else place
        copy = beside.with_name(f"{name}-{'vllm' if is_vllm else format.name}")
        words = ["saliq", "convert", given, str(copy), "--format", format.name]
        if is_vllm:
            words += ["--target", "vllm"]
        if location.file:
            words += ["--model", str(location.root)]
        return shlex.join(words)

    def quantize(self, *options: str) -> str:
        """The command for what only quantizing again can put right."""
        target = ["--target", "vllm"] if self.engine == "vllm" else []
        return shlex.join(["saliq", "quantize", "ORIGINAL", "OUT", *options, *target])

    def skip_list(
        self, packed: Collection[str], floats: Collection[str], skipped: Collection[str]
    ) -> Iterator[Finding]:
        """Where the layers that the engine takes for float are not the ones that are."""
        if missed := set(floats) - set(skipped):
            yield Finding(
                f"Stored in float, but not declared in a way that it matches: {some(missed)}.",
                self.convert(),
            )
        if caught := set(packed) & set(skipped):
            yield Finding(
                f"Stored packed, but matched by the names to leave in float: {some(caught)}.",
                self.convert(),
            )

    def wrong_grids(self, stored: Mapping[str, Scheme]) -> Iterator[Finding]:
        """`stored` has the schemes of packed layers, by the names that the engine matches."""
        declared, format = self.packed.declared, self.format
        if not declared or declared.format is not format:
            return
        if declared.groups:
            matched = format.declared_schemes(declared, stored)
            wrong = [
                name
                for name, own in stored.items()
                if matched[name][0] != replace(own, is_reordered=False)
            ]
        elif len(declared.widths) < 2 and not declared.mixed_widths:
            return
        else:
            usual, named = format.usual_grid(self.entry), format.named_grids(self.entry, stored)
            wrong = [
                name
                for name, own in stored.items()
                if named.get(name, usual) not in ((own.bits, own.symmetric), (own.bits, None))
            ]
        if wrong:
            problem = f"The scheme that it matches is not the stored one for {some(wrong)}."
            yield Finding(problem, self.convert(COMPRESSED_TENSORS))


Rule = Callable[[EngineCheck], Iterator[Finding]]


def damage(check: EngineCheck) -> Iterator[Finding]:
    for fault in check.layer_map.faults[:3]:
        yield Finding(f"{fault} The files are incomplete, or config.json is another model's.")
    for contradiction in check.packed.contradictions():
        yield Finding(contradiction, check.convert())


def in_dialect(check: EngineCheck, dialect: Dialect) -> Iterator[Finding]:
    """The other rules are those of other loaders."""
    yield from damage(check)
    note, fix = dialect.notes[check.engine], check.convert(check.default_format)
    if check.engine in dialect.refused_by:
        yield Finding(note, fix if check.default_format.vllm.loads else check.convert(DENSE))
    else:
        yield Finding(f"{note} That loader's rules are not checked.", fix, fatal=False)


def odd_files(check: EngineCheck) -> Iterator[Finding]:
    if check.packed.location.root != check.packed.folder:
        problem = "It has no class for VILA. The rest is about the language model in llm/."
        yield Finding(problem, fatal=False)
    if not check.packed.is_written:
        return
    files = check.packed.checkpoint.files
    is_usual = len(files) > 1 or files[0].name.startswith(("model.", "model-", "pytorch_model"))
    is_found = is_usual or (check.engine == "vllm" and files[0].suffix == ".safetensors")
    if not is_found or files[0].parent != check.packed.folder or files[0].suffix == ".pt":
        problem = f"It does not look for weights in {files[0].name}."
        yield Finding(problem, check.convert())
