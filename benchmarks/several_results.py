"""Seconds for several results from one command, and for each of them alone. Prints JSON lines.

python benchmarks/several_results.py MODEL int4 nvfp4a16 fp8 -- --device cpu
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def seconds(model, schemes, flags):
    choices = [word for scheme in schemes for word in ("--scheme", scheme)]
    with tempfile.TemporaryDirectory() as scratch:
        command = ["saliq", "quantize", model, str(Path(scratch, "out")), *choices, *flags]
        before = os.times()
        subprocess.run([sys.executable, "-m", *command], stdout=sys.stderr, check=True)
        *_, user, system, elapsed = (b - a for a, b in zip(before, os.times(), strict=True))
    return {"seconds": round(elapsed, 1), "cpu seconds": round(user + system, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("schemes", nargs="+")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:own]), sys.argv[own + 1 :]
    for schemes in (args.schemes, *([scheme] for scheme in args.schemes)):
        print(json.dumps({"schemes": schemes} | seconds(args.model, schemes, flags)), flush=True)


if __name__ == "__main__":
    main()
