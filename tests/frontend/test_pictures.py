"""Files as people save them give the pixels that a person sees."""

import base64
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from brim.errors import RequestError
from brim.inputs.attachments import from_url
from brim.inputs.pictures import Picture
from brim.inputs.video import Video
from brim.memory.admission import Shares, media_bytes
from tests.frontend.media import clip, photo, saved

PHOTO = photo(96, 64)
GREY = PHOTO.convert("L")


def seen(source):
    return np.asarray(Picture(source, (255, 255, 255)).decode((28, 28))[0].convert("RGB")).astype(
        int
    )


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    "image, form, options, error",
    [
        *((PHOTO, form, {}, 0) for form in ("PNG", "BMP", "TIFF")),
        (PHOTO, "TIFF", {"compression": "tiff_lzw"}, 0),
        (PHOTO, "WEBP", {"lossless": True}, 0),
        (PHOTO, "JPEG", {"quality": 95, "progressive": True}, 3),
        (PHOTO, "MPO", {"quality": 95, "save_all": True, "append_images": [GREY]}, 3),
        (PHOTO.convert("CMYK"), "JPEG", {"quality": 95}, 3),
        (PHOTO.convert("CMYK"), "TIFF", {}, 0),
        (PHOTO.quantize(), "PNG", {}, 8),
        (PHOTO.quantize(), "GIF", {"save_all": True, "append_images": [GREY]}, 8),
        (PHOTO.convert("RGBA"), "PNG", {}, 0),
    ],
)
def test_every_format_gives_the_same_colours(image, form, options, error):
    assert np.abs(seen(saved(image, form, **options)) - np.asarray(PHOTO)).mean() <= error


@pytest.mark.parametrize(
    "form, scale, kind",
    [("PNG", 1, "u1"), ("PNG", 257, "<u2"), ("TIFF", 257, ">u2"), ("TIFF", 1 / 255, "f4")],
)
def test_grey_of_any_depth_is_neither_clipped_nor_black(form, scale, kind):
    deep = Image.fromarray((np.asarray(GREY, float) * scale).astype(kind))

    assert (seen(saved(deep, form)) == np.asarray(GREY)[..., None]).all()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_picture_is_turned_upright(form, orientation):
    data = saved(PHOTO, form, exif=tagged(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    picture = Picture(data, (255, 255, 255))

    image, turned = picture.decode((28, 28))

    assert upright.size == ((64, 96) if orientation > 4 else (96, 64))
    assert upright.size == (picture.size[::-1] if turned else picture.size)
    assert (np.asarray(image) == seen(saved(upright))).all()


@pytest.mark.parametrize("mode, form", [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_what_lies_under_transparent_pixels_is_not_seen(mode, form):
    noise = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)
    noise[..., 3], noise[:4] = 0, (0, 0, 0, 255)

    pixels = seen(saved(Image.fromarray(noise).convert(mode), form))

    assert (pixels[:4] == 0).all()
    assert (pixels[4:] == 255).all()


def test_deep_grey_keeps_its_transparency_and_which_end_is_white():
    deep = Image.fromarray(np.array([[0, 257, 65535]], np.uint16))

    assert seen(saved(deep, transparency=257))[0, :, 0].tolist() == [0, 255, 255]
    assert seen(saved(deep, "TIFF", tiffinfo={262: 0}))[0, :, 0].tolist() == [255, 254, 0]


@pytest.mark.parametrize(
    "mode, size, form, options",
    [
        ("1", (4960, 7016), "TIFF", {"compression": "group4"}),
        ("RGB", (5712, 4284), "JPEG", {"progressive": True}),
    ],
)
def test_a_scan_and_a_phones_photograph_fit_the_least_memory(mode, size, form, options):
    picture = Picture(saved(Image.new(mode, size), form, **options), (0, 0, 0))
    fitted = (4116, 3080) if mode == "RGB" else (2996, 4256)

    needed = picture.scratch_bytes(fitted) + 3 * fitted[0] * fitted[1]
    assert needed < Shares.of(1 << 25, media_bytes(0, pictures=True)).decoded


def test_a_callers_picture_is_left_as_it_was():
    image = Image.open(io.BytesIO(saved(PHOTO, "JPEG", exif=tagged(6))))

    assert seen(image).shape == seen(image).shape == (96, 64, 3)
    assert image.size == (96, 64)


def test_a_huge_jpeg_is_decoded_small():
    picture = Picture(saved(Image.new("L", (8064, 6048), 99), "JPEG"), (0, 0, 0))

    assert picture.decode((2048, 1536))[0].size == (4032, 3024)
    assert picture.scratch_bytes((2048, 1536)) < 4 * 8064 * 6048


def test_base64_is_read_however_it_was_written():
    data = saved(PHOTO) + b"?"
    forms = base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data)

    for text in (*forms, *(form.rstrip(b"=\n") for form in forms)):
        assert from_url("image", "DATA:image/png;base64," + text.decode()).source == data
    with pytest.raises(RequestError, match="not valid base64"):
        from_url("image", f"data:image/png;base64,{forms[0]}")


FILES = [saved(PHOTO, form) for form in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")]


@settings(max_examples=150)
@given(st.sampled_from(FILES), st.integers(0, 400), st.binary(max_size=4), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_picture_is_read_or_refused(data, at, junk, cut):
    try:
        picture = Picture(data[:at] + junk + (b"" if cut else data[at + len(junk) :]), (0, 0, 0))
        if picture.scratch_bytes((28, 28)) < 1 << 24:
            assert picture.decode((28, 28))[0].mode in ("RGB", "L")
    except RequestError as error:
        assert error.status == 400


def brightness(video, numbers):
    return [round(np.asarray(frame)[32:].mean() / 4) for frame, _ in video.decode(numbers)]


@pytest.mark.parametrize(
    "options",
    [
        {"g": "8"},
        {"g": "8", "x264-params": "open-gop=1:bframes=3:b-adapt=0"},
        {"form": "matroska", "g": "8"},
        {"form": "mpegts", "g": "8"},
        {"form": "webm", "codec": "libvpx-vp9", "g": "8", "deadline": "realtime"},
        {"form": "avi", "codec": "mpeg4", "qmax": "2"},
    ],
    ids=str,
)
def test_the_frames_that_were_asked_for_come(options):
    video, numbers = Video(clip(48, **options), 1 << 28), [0, 7, 8, 23, 31, 47]

    assert (video.frames, video.fps, video.size) == (48, 10, (96, 64))
    assert brightness(video, numbers) == numbers


def test_a_phones_video_is_turned_upright():
    [(frame, turned)] = Video(clip(2, rotation=-90), 1 << 28).decode([0])

    assert (frame.size, turned) == ((64, 96), True)
    assert min(frame.getpixel((60, 4))) > 240


def test_a_clip_that_was_cut_short_ends_with_the_frames_that_exist():
    data = clip(25, form="avi", codec="mpeg4", qmax="2")
    video = Video(data[: data.rindex(b"00dc", 0, data.index(b"idx1"))], 1 << 28)

    assert video.frames == 24
    assert brightness(video, [0, 23]) == [0, 23]


def test_a_playlist_cannot_name_another_file(tmp_path):
    (tmp_path / "own.ts").write_bytes(clip(4, form="mpegts"))
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile own.ts\n")

    with pytest.raises(RequestError, match="not in a format"):
        Video(tmp_path / "list", 1 << 28)


CLIPS = [clip(6, fragmented=True), clip(6, form="matroska")]


@settings(max_examples=100)
@given(st.sampled_from(CLIPS), st.integers(0, 1800), st.binary(max_size=4), st.booleans())
def test_a_damaged_clip_is_read_or_refused(data, at, junk, cut):
    try:
        video = Video(data[:at] + junk + (b"" if cut else data[at + len(junk) :]), 1 << 26)
        assert len(list(video.decode([0, video.frames - 1]))) == 2
    except RequestError as error:
        assert error.status == 400
