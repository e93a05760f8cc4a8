"""Running what tests/consumers/run has installed."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import torch
from packaging.version import Version

INSTALLED = Path(__file__).parents[2] / ".consumers"


def run(engine, program, *arguments):
    path = INSTALLED / engine / "bin" / program
    assert path.exists(), f"{path} is missing. tests/consumers/run installs it."
    done = subprocess.run(
        [path, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""},
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done


class Engine:
    """A process without saliq that loads one folder after another. It starts when first asked."""

    def __init__(self, python, script, folders, **variables):
        self._command = [python, Path(__file__).with_name(script)]
        self._variables = os.environ | {"OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"} | variables
        self._scratch = folders.mktemp("engine")
        self._process = None

    def _started(self):
        if self._process is None:
            python = self._command[0]
            assert Path(python).exists(), f"{python} is missing. tests/consumers/run installs it."
            with (self._scratch / "engine.log").open("w") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self._process = subprocess.Popen(
                    self._command, env=self._variables, text=True, **pipes
                )
        return self._process

    def observe(self, folder, ids, **options):
        """`logprobs` of every token after the first of `ids`, or else an `error`."""
        process, result = self._started(), self._scratch / f"{uuid.uuid4()}.pt"
        job = {"result": str(result), "folder": str(folder), "ids": ids, **options}
        print(json.dumps(job), file=process.stdin, flush=True)
        is_done = f"done {result}\n" in iter(process.stdout)
        assert is_done, (self._scratch / "engine.log").read_text()[-4000:]
        if (log := result.with_suffix(".log")).exists():
            print(log.read_text(errors="replace")[-6000:])  # pytest shows it with a failure.
        return torch.load(result)

    def version(self):
        """Of the vLLM that it would import."""
        program = (
            "from importlib.metadata import distributions\n"
            "print(next(d.version for d in distributions() if d.name.startswith('vllm')))"
        )
        return Version(subprocess.check_output([self._command[0], "-c", program], text=True))

    def close(self):
        if self._process is not None:
            self._process.communicate()


class Transformers:
    """It needs gptqmodel for some formats and compressed-tensors for others, and has just one."""

    def __init__(self, folders):
        hidden = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
        self._engines = {
            name: Engine(INSTALLED / name / "bin/python", "load_stock.py", folders, **hidden)
            for name in ("compressed-tensors", "gptqmodel")
        }

    def observe(self, folder, ids, **options):
        is_compressed = '"compressed-tensors"' in (folder / "config.json").read_text()
        engine = self._engines["compressed-tensors" if is_compressed else "gptqmodel"]
        return engine.observe(folder, ids, **options)

    def close(self):
        for engine in self._engines.values():
            engine.close()
