"""A Whisper model against plain rounding, on speech that eSpeak NG reads out.

python benchmarks/speech.py MODEL TEXT WORK [CLIPS]

TEXT is English prose, and WORK a folder for the recordings and results. Stock transformers does the
scoring, on dense copies, and on other sentences in another voice.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from encoders import sentences_in

import saliq
from saliq.calibration.audio import read_clips
from saliq.calibration.notes import Notes

SCORED, HELD_OUT, SENTENCES_IN_A_CLIP, RATE = 8, 4, 3, 16_000


def record(folder, sentences, voices):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(len(sentences) // SENTENCES_IN_A_CLIP):
        text = " ".join(sentences[SENTENCES_IN_A_CLIP * number :][:SENTENCES_IN_A_CLIP])
        voice, file = voices[number % len(voices)], folder / f"{number}.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-w", file, text], check=True)
    return folder


@torch.no_grad()
def divergences(name, folders, recordings):
    """KL on the original's own transcripts."""
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    load = transformers.AutoModelForSpeechSeq2Seq.from_pretrained
    original, *others = (load(each, dtype=torch.float32) for each in (name, *folders))
    by_token = []
    for clip in read_clips(recordings, SCORED, RATE, 30 * RATE, 0, Notes()):
        heard = extract(clip.sound.numpy() / 2**15, sampling_rate=RATE, return_tensors="pt")
        said = original.generate(**heard, max_length=192, return_dict_in_generate=True).sequences
        expected, *found = (
            model(**heard, decoder_input_ids=said[:, :-1]).logits[0].log_softmax(-1)
            for model in (original, *others)
        )
        by_token.append(torch.stack([(expected.exp() * (expected - f)).sum(1) for f in found]))
    return torch.cat(by_token, dim=1).mean(1).tolist()


if __name__ == "__main__":
    name, text, work = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    clips = int(sys.argv[4]) if sys.argv[4:] else 128
    scored = SENTENCES_IN_A_CLIP * SCORED
    sentences = sentences_in(text, scored + SENTENCES_IN_A_CLIP * (clips + HELD_OUT))
    calib = record(work / "calibration", sentences[scored:], ("en-us", "en-gb+f3", "en-us+f2"))
    folders = []
    for effort in ("standard", "rtn"):
        packed = work / f"{Path(name).name}-{effort}"
        saliq.quantize(name, packed, effort=effort, calib=calib, samples=clips)
        folders.append(packed.with_name(f"{packed.name}-dense"))
        saliq.convert(packed, folders[-1], "dense", dtype="float32", overwrite=True)
    recordings = record(work / "scored", sentences[:scored], ("en-gb+m3",))
    ours, plain = divergences(name, folders, recordings)
    print(json.dumps({"model": name, "saliq": ours, "rtn": plain, "ratio": ours / plain}))
