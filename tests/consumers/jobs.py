"""Runs in an engine's environment, and does one job after another.

A job is a line of JSON on standard input: `result`, the file for what was seen, and the arguments
of the engine's `observe`. A line on standard output says that it is done.
"""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch

SECONDS = 900


def in_this_process(observe, job, result):
    signal.alarm(SECONDS)
    try:
        seen = observe(**job)
    except Exception as error:
        traceback.print_exc()
        seen = {"error": f"{type(error).__name__}: {error}"}
    signal.alarm(0)
    assert "saliq" not in sys.modules or os.environ.get("VLLM_PLUGINS") == "saliq"
    torch.save(seen, result)


def in_a_fork(observe, job, result):
    """For an engine that keeps global state, and may crash."""
    if (child := os.fork()) == 0:
        try:
            with result.with_suffix(".log").open("w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            in_this_process(observe, job, result)
            sys.stdout.flush()
        finally:
            os._exit(0)
    _, status = os.waitpid(child, 0)
    if not result.exists():
        torch.save({"error": f"It ended with the status {status}."}, result)


def serve(observe, run):
    for line in sys.stdin:
        job = json.loads(line)
        result = Path(job.pop("result"))
        run(observe, job, result)
        print(f"\ndone {result}", flush=True)
