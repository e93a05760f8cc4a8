"""Score GGUF files with llama-perplexity, beside llama-quantize's with an importance matrix.

python benchmarks/k_quants.py MODEL FLOAT.gguf WORK --texts TEXT... --peers NAME... --files GGUF...

FLOAT.gguf is MODEL from llama.cpp's converter, whose programs must be on the path. The matrix is of
saliq's default rows. Scores are on the second halves of evenly spaced windows.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

from default_rows import ROW_LENGTH, default_rows
from transformers import AutoTokenizer


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, check=True, text=True, errors="replace")
    return done.stdout + done.stderr


def made(path, make):
    """What an earlier call has finished is used again."""
    if not path.exists():
        make(partial := path.with_stem(f"{path.stem}-partial"))
        partial.replace(path)
    return path


def importance_matrix(args, tokenizer):
    text = args.work / "calibration.txt"
    text.write_text("".join(tokenizer.batch_decode(default_rows(tokenizer))), "utf-8")
    options = "-m", args.original, "-f", text, "-c", ROW_LENGTH, "-t", args.threads
    options += "--no-ppl", "--parse-special"
    return made(args.work / "matrix.gguf", lambda to: llama("imatrix", *options, "-o", to))


def windows_of(text, args, tokenizer):
    ids = tokenizer(text.read_text("utf-8"), add_special_tokens=False).input_ids
    starts = range(0, len(ids) - ROW_LENGTH, len(ids) // (args.windows + 1))
    windows = tokenizer.batch_decode([ids[start : start + ROW_LENGTH] for start in starts])
    (path := args.work / text.name).write_text("".join(windows), "utf-8")
    return path


def kl(file, text, args):
    common = "-f", text, "-c", ROW_LENGTH, "-b", ROW_LENGTH, "--chunks", args.windows
    common += "-t", args.threads, "--kl-divergence-base"
    base = made(
        text.with_suffix(".logits"),
        lambda to: llama("perplexity", "-m", args.original, *common, to),
    )
    said = llama("perplexity", "-m", file, *common, base, "--kl-divergence")
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", said)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("original", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--peers", nargs="*", default=[], help="llama-quantize's names")
    parser.add_argument("--files", type=Path, nargs="*", default=[])
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [windows_of(text, args, tokenizer) for text in args.texts]

    def peer_file(name):
        given = "--imatrix", importance_matrix(args, tokenizer), args.original
        path = args.work / f"{name}.gguf"
        return made(path, lambda to: llama("quantize", *given, to, name, args.threads))

    for file in (*args.files, *args.peers):
        file = file if isinstance(file, Path) else peer_file(file)
        scores = {text.stem: kl(file, text, args) for text in texts}
        print(json.dumps({"file": file.name, "bytes": file.stat().st_size} | scores), flush=True)


if __name__ == "__main__":
    main()
