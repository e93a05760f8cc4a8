import io
import os
import struct
import zlib

import numpy as np
import pytest
from pictures import picture
from PIL import Image, ImageCms

from saliq.vision.files import MediaError
from saliq.vision.images import at_most, read_image

PICTURE = picture()
GREY = PICTURE.convert("L")


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def distance(one, other):
    assert (one.mode, one.size) == ("RGB", other.size)
    return np.abs(np.asarray(one, float) - np.asarray(other.convert("RGB"), float)).mean()


def png_claiming(width, height):
    content = bytearray(saved(PICTURE, "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def profile(name):
    return ImageCms.ImageCmsProfile(ImageCms.createProfile(name)).tobytes()


FORMS = {
    "png": (lambda: saved(PICTURE, "PNG"), 0),
    "bmp": (lambda: saved(PICTURE, "BMP"), 0),
    "webp": (lambda: saved(PICTURE, "WEBP", lossless=True), 0),
    "progressive jpeg": (lambda: saved(PICTURE, "JPEG", quality=95, progressive=True), 3),
    "cmyk jpeg": (lambda: saved(PICTURE.convert("CMYK"), "JPEG", quality=95), 3),
    "cmyk tiff": (lambda: saved(PICTURE.convert("CMYK"), "TIFF"), 0),
    "palette": (lambda: saved(PICTURE.quantize(256), "PNG"), 8),
    "opaque alpha": (lambda: saved(PICTURE.convert("RGBA"), "PNG"), 0),
    "animated": (lambda: saved(PICTURE, "PNG", save_all=True, append_images=[picture(1)]), 0),
    "srgb profile": (lambda: saved(PICTURE, "PNG", icc_profile=profile("sRGB")), 0),
    "profile of another mode": (lambda: saved(PICTURE, "PNG", icc_profile=profile("XYZ")), 0),
    "damaged profile": (lambda: saved(PICTURE, "PNG", icc_profile=b"nonsense"), 0),
    "damaged exif": (lambda: saved(PICTURE, "PNG", exif=b"Exif\0\0nonsense"), 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_picture_reads_alike_however_it_was_saved(form):
    content, tolerance = FORMS[form]
    assert distance(read_image(content()), PICTURE) <= tolerance


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored_as"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_turns_it_upright_once(kind, orientation, stored_as):
    exif = Image.Exif()
    exif[0x0112] = orientation
    quality = {} if kind == "TIFF" else {"quality": 95}
    content = saved(PICTURE.transpose(Image.Transpose[stored_as]), kind, exif=exif, **quality)
    assert distance(read_image(read_image(content)), PICTURE) < 4


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("PNG", np.asarray(GREY).astype(np.uint16) * 257),
        ("TIFF", (np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")),
        ("TIFF", np.asarray(GREY).astype(np.int32) * 257),
        ("TIFF", np.asarray(GREY).astype(np.float32) / 255),
    ],
)
def test_deep_pictures_keep_their_brightness(kind, values):
    assert distance(read_image(saved(Image.fromarray(values), kind)), GREY) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_transparency_shows_white(mode):
    clear = Image.new(mode, (8, 8), 0)
    options = {"P": {"transparency": 0}, "RGB": {"transparency": (0, 0, 0)}}.get(mode, {})
    assert distance(read_image(saved(clear, "PNG", **options)), Image.new("L", (8, 8), 255)) == 0


def test_a_colour_profile_is_applied():
    """With its red and blue primaries exchanged, a profile exchanges those channels."""
    swapped = profile("sRGB").replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ")
    swapped = swapped.replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace(*(name.encode("utf-16-be") for name in ("sRGB", "sBGR")))
    expected = Image.merge("RGB", PICTURE.split()[::-1])
    assert distance(read_image(saved(PICTURE, "PNG", icc_profile=swapped)), expected) < 1


def test_the_suffix_does_not_matter_and_the_original_is_untouched(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(PICTURE, "PNG"))
    assert distance(read_image(tmp_path / "a.jpg"), PICTURE) == 0
    given = picture()
    given.info["note"] = "mine"
    read_image(given).putpixel((0, 0), (1, 2, 3))
    assert given.info == {"note": "mine"}
    assert distance(given, PICTURE) == 0


REFUSED = {
    "is empty": b"",
    "not a JPEG": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    "cut short": saved(PICTURE, "JPEG")[:-200],
    "Export it as JPEG": b"\0\0\0\x18ftypheic" + bytes(40),
    "limit of 80 megapixels": png_claiming(10_000, 10_000),
    "80 megapixels": png_claiming(100_000, 100_000),
    "at most 200 times": saved(Image.new("L", (500, 2)), "PNG"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_picture_gets_its_cause(message, recwarn):
    with pytest.raises(MediaError, match=message):
        read_image(REFUSED[message])
    assert not recwarn


def test_a_bad_name_gets_its_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "big.png").touch()
    os.truncate(tmp_path / "big.png", (128 << 20) + 1)
    names = {"none.png": "No such file", "pipe": "ordinary", "": "ordinary", "big.png": "of 128"}
    for name, message in names.items():
        with pytest.raises(MediaError, match=message):
            read_image(tmp_path / name)
    with pytest.raises(MediaError, match="downloads no images"):
        read_image("https://pictures.invalid/a.png")


def test_at_most_keeps_the_shape():
    assert at_most(picture(size=(400, 100)), 10_000).size == (200, 50)
    assert at_most(PICTURE, 10_000) is PICTURE
