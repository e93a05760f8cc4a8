"""The `saliq quantize` command from start to exit: time, peak memory, and the cost of a kill.

python benchmarks/whole_run.py MODEL OUT [--ranks 2] [--kill-after 15] [-- FLAGS OF QUANTIZE]

`--copies 2` runs two whole jobs side by side. Twice one job's time alone, over theirs, is the most
that two ranks could gain on this machine.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import save_file

from saliq.checkpoint.hub.resolving import model_folder
from saliq.checkpoint.side_files.selection import side_paths
from saliq.checkpoint.weights import Checkpoint


def first_blocks(model, count, folder):
    """A copy of a Llama-like model that ends after `count` blocks."""
    source = model_folder(model)
    weights = Checkpoint(source)
    folder.mkdir()
    late = [k for k in weights.tensors if (n := re.search(r"\.(\d+)\.", k)) and int(n[1]) >= count]
    kept = weights.read(weights.tensors.keys() - set(late))
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps(config))
    for name, path in side_paths(source).items():
        if "/" not in name:
            (folder / name).write_bytes(path.read_bytes())
    return folder


def run(command, kill_after=None):
    """Its seconds, and what it said."""
    started, said = time.perf_counter(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            said += line
            print(f"{time.perf_counter() - started:6.1f} {line}", end="", file=sys.stderr)
            if kill_after and re.match(rf"block {kill_after}/\d+ .* left", line):
                process.kill()
    if process.returncode and not kill_after:
        sys.exit(process.returncode)
    return round(time.perf_counter() - started, 1), said


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--blocks", type=int, help="use only the model's first blocks")
    parser.add_argument("--ranks", type=int, default=1)
    manner = parser.add_mutually_exclusive_group()
    manner.add_argument("--kill-after", type=int, metavar="BLOCK")
    manner.add_argument("--copies", type=int, default=1, help="independent jobs to run at once")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    model = args.model
    if args.blocks:
        model = first_blocks(model, args.blocks, args.out.with_name(f"{args.out.name}-source"))
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={args.ranks}"]
    program = [sys.executable, *(torchrun if args.ranks > 1 else ()), "-m", "saliq"]
    outs = [args.out, *(f"{args.out}-{copy}" for copy in range(2, args.copies + 1))]
    commands = [[*program, "quantize", str(model), str(out), *flags] for out in outs]

    found = {}
    if args.kill_after:
        found["seconds until the kill"], _ = run(commands[0], args.kill_after)
    with ThreadPoolExecutor(args.copies) as pool:
        found["seconds"], said = max(pool.map(run, commands))
    report = json.loads((args.out / "saliq-report.json").read_text())
    if resumed := re.search(r"Resuming after block (\d+)", said):
        found["seconds of the finished blocks"] = sum(report["block_seconds"][: int(resumed[1])])
        found["seconds to catch up"] = float(re.search(r"Caught up in (\S+) s", said)[1])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    found["cpu seconds"] = round(usage.ru_utime + usage.ru_stime, 1)
    print(json.dumps(found | report["memory"] | {"kl": report["held_out"]["kl"]}))


if __name__ == "__main__":
    main()
