"""Models that write down speech, calibrated on audio files."""

import shutil
import wave

import numpy as np
import pytest
import torch
import transformers
from crashes import Stored
from hf.test_other_inputs import built
from runs import all_bytes, quantize, weight_bytes

import saliq
from saliq.calibration.audio import read_clips
from saliq.calibration.notes import Notes
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

av = pytest.importorskip("av")

RATE = 16_000


def tune(seed, seconds, rate=RATE):
    time = np.arange(int(seconds * rate)) / rate
    return (8000 * np.sin(2 * np.pi * (200 + 90 * seed) * time * (1 + time / 4))).astype(np.int16)


def save_wav(path, sound, rate=RATE, channels=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(sound.repeat(channels).tobytes())
    return path


def save_coded(path, sound, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound[None], "s16", "mono")
        frame.rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def save_whisper(folder):
    """It hears a second at a time."""
    settings = {"max_source_positions": 50, "max_target_positions": 12, "num_mel_bins": 8}
    settings |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None, "init_std": 0.1}
    built("WhisperForConditionalGeneration", **settings).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    return folder


def save_recordings(folder):
    for number in range(4):
        save_wav(folder / f"ottoline-{number}.wav", tune(number, 2.5))
    (folder / "notes.txt").write_text("Not audio.")
    return folder


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return save_recordings(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="module")
def finished(whisper, recordings, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, quantize(whisper, out, calib=recordings)


def test_both_stacks_are_packed_with_less_error_than_rounding(
    whisper, recordings, finished, tmp_path
):
    out, report = finished
    assert len(report["layers"]) == 6 + 10 and report["calibration"]["rows"] == 8
    assert list(report["held_out"]["by_kind"]) == ["speech"]
    assert not any(b"ottoline" in content for content in all_bytes(out).values())
    quantize(whisper, tmp_path, calib=recordings, effort="rtn")
    extract = transformers.AutoFeatureExtractor.from_pretrained(out)
    heard = extract(
        [tune(n + 0.5, 1) / 2**15 for n in range(3)], sampling_rate=RATE, return_tensors="pt"
    )
    original = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(whisper)
    said = original.generate(**heard, max_length=12, return_dict_in_generate=True).sequences
    with torch.no_grad():
        models = original, *(saliq.load(each, "float32", "cpu") for each in (out, tmp_path))
        expected, ours, rounded = (
            m(**heard, decoder_input_ids=said[:, :11]).logits for m in models
        )
    assert (ours - expected).square().sum() < 0.4 * (rounded - expected).square().sum()
    assert models[1].generate(**heard, max_length=6).ndim == 2
    assert inspect(whisper, Recipe(), False)["packed_layers"] == 16


def test_a_run_resumes_with_its_transcripts(whisper, recordings, finished, tmp_path, capsys):
    moved, out = shutil.copytree(recordings, tmp_path / "moved"), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        quantize(whisper, out, calib=recordings, on_block=Stored(after=1))
    quantize(whisper, out, calib=moved, on_block=(solved := Stored()), progress=True)
    assert solved == [1] and "Transcribing" not in capsys.readouterr().err
    assert weight_bytes(out) == weight_bytes(finished[0])
    save_wav(moved / "ottoline-0.wav", tune(9, 2.5))
    with pytest.raises(saliq.OutputError, match="calibration data"):
        quantize(whisper, out, calib=moved)


def test_a_recording_reads_alike_however_it_was_saved(tmp_path):
    sound, notes = tune(1, 2.1), Notes()
    files = [
        save_wav(tmp_path / "stereo.WAV", tune(1, 2.1, 44_100), 44_100, channels=2),
        save_wav(tmp_path / "telephone.wav", tune(1, 2.1, 8000), 8000),
        save_coded(tmp_path / "a.flac", sound, "flac"),
        save_coded(tmp_path / "a.mp3", sound, "mp3"),
    ]
    for file in files:
        clips = read_clips(file, 9, RATE, RATE, 0, notes)  # The last tenth is too short for a clip.
        found = torch.cat([clip.sound for clip in clips]).numpy().astype(float)
        assert np.linalg.norm(found - sound[: 2 * RATE]) < 0.1 * np.linalg.norm(found), file
    (tmp_path / "broken.wav").write_bytes(b"RIFF and no more")
    (tmp_path / "._a.flac").write_bytes(b"of macOS")
    save_wav(tmp_path / "silent.wav", 0 * sound)
    shutil.copy(files[2], tmp_path / "copy.flac")
    assert len(read_clips(tmp_path, 99, RATE, RATE, 0, notes)) == 2 * len(files)
    assert [line[:15] for line in notes.lines] == ["Skipped 1 file."]


def test_what_is_not_speech_is_refused(whisper, recordings, tmp_path):
    for calib, message in (
        (None, "calibrated and scored on speech"),
        ([[1, 2, 3]], "calibrated on audio files"),
        ("Some text.", "no such file"),
        (recordings / "notes.txt", "not an audio file"),
        (save_wav(tmp_path / "one.wav", tune(0, 1)), "Two clips"),
    ):
        with pytest.raises(saliq.CalibrationError, match=message):
            quantize(whisper, tmp_path / "out", calib=calib)
    deaf = shutil.copytree(whisper, tmp_path / "deaf")
    (deaf / "preprocessor_config.json").unlink()
    with pytest.raises(saliq.ModelError, match="no feature extractor"):
        quantize(deaf, tmp_path / "out", calib=recordings)
    assert not (tmp_path / "out").exists()
