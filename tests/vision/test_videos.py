import struct
import sys

import numpy as np
import pytest
from pictures import grey_level, picture, save_video
from PIL import Image

from saliq.core.errors import SettingsError
from saliq.vision.files import MediaError
from saliq.vision.videos import read_video

av = pytest.importorskip("av")


def numbers(video):
    """Which frames these are, by their brightness."""
    return [round((np.asarray(frame).mean() - grey_level(0)) / 4) for frame in video.frames]


def greys(count):
    return [Image.new("RGB", (64, 48), (grey_level(i),) * 3) for i in range(count)]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"bf": "2"}),
        ("a.mov", "mpeg4", {"bf": "2"}),
        ("a.mkv", "libx264", {"bf": "2"}),
        ("a.webm", "libvpx-vp9", {"lossless": "1"}),
        ("a.avi", "mpeg4", {"bf": "2"}),
        ("a.ts", "libx264", {"bf": "2"}),
    ],
)
def test_frames_are_spread_from_first_to_last(tmp_path, name, codec, options):
    path = save_video(tmp_path / name, 43, codec, options=options)
    video = read_video(path, 7)
    assert numbers(video) == video.indices == [0, 7, 14, 21, 28, 35, 42]
    assert (video.length, video.fps) == (43, 10)
    assert numbers(read_video(path.read_bytes(), 43)) == list(range(43))


def test_a_short_video_repeats_frames_and_a_rate_stops_at_the_end(tmp_path):
    path = save_video(tmp_path / "a.mp4", 12)
    assert numbers(read_video(save_video(tmp_path / "b.mp4", 2), 4)) == [0, 0, 1, 1]
    assert numbers(read_video(path, 8, fps=2)) == [0, 5, 10]
    assert numbers(read_video(path, 2, fps=2)) == [0, 5]


def test_a_phone_video_is_turned_upright(tmp_path):
    upright = picture(size=(48, 64))
    stored = [upright.transpose(Image.Transpose.ROTATE_90)]
    content = save_video(tmp_path / "a.mp4", images=stored).read_bytes()
    # The track's matrix, as a phone held upright writes it: a quarter turn clockwise.
    at = content.index(b"tkhd") + 44
    turned = content[:at] + struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0) + content[at + 20 :]
    frame = read_video(turned, 1).frames[0]
    assert np.abs(np.asarray(frame, float) - np.asarray(upright)).mean() < 8


def test_animations_and_folders_need_no_decoder(tmp_path, monkeypatch):
    path = save_video(tmp_path / "a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "saliq.vision.video_files", raising=False)
    first, *rest = greys(11)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=50)
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(greys(11)):
        frame.save(tmp_path / "frames" / f"frame{number}.png")
    animation = read_video(tmp_path / "a.gif", 6)
    assert numbers(animation) == numbers(read_video(tmp_path / "frames", 6)) == [0, 2, 4, 6, 8, 10]
    assert animation.fps == 20
    with pytest.raises(SettingsError, match=r"\.\[video\]"):
        read_video(path)


def test_many_large_frames_are_scaled_down(tmp_path):
    path = save_video(tmp_path / "a.mp4", images=[picture(size=(512, 512))] * 2)
    assert {frame.size for frame in read_video(path, 4).frames} == {(512, 512)}
    assert {frame.size for frame in read_video(path, 2048).frames} == {(256, 256)}


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_video(tmp_path / "private.ts", codec="libx264")
    playlists = {
        "a.mp4": "ffconcat version 1.0\nfile private.ts\n",
        "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.ts\n#EXT-X-ENDLIST\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(MediaError, match="is not an MP4"):
            read_video(tmp_path / name)


def test_a_bad_video_gets_its_cause(tmp_path):
    path = save_video(tmp_path / "a.mp4")
    (tmp_path / "empty").mkdir()
    with pytest.raises(MediaError, match="cut short"):
        read_video(path.read_bytes()[:300])
    with pytest.raises(MediaError, match="no pictures"):
        read_video(tmp_path / "empty")
    with pytest.raises(SettingsError, match="--frames must be from 1"):
        read_video(path, 0)


@pytest.mark.slow
def test_too_many_frames_are_refused(tmp_path):
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        track = container.add_stream("mpeg4", rate=10, width=16, height=16)
        for time in range(500_001):
            packet = av.Packet(b"undecoded")
            packet.stream, packet.pts, packet.dts = track, time, time
            container.mux_one(packet)
    with pytest.raises(MediaError, match="limit of 500,000 frames"):
        read_video(tmp_path / "a.avi")
