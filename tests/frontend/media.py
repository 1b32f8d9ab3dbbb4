"""Pictures and clips for tests, and the chat messages that carry them."""

import base64
import io
from fractions import Fraction

import numpy as np
from PIL import Image


def photo(width, height, seed=0):
    """Smooth patches of colour, so that it is neither symmetric nor slow to compress."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def clip(frames, size=(96, 64), fps=10, form="mp4", codec="libx264", rotation=0, **options):
    """Frame i is as bright as 4 * (i % 50), but for a white square at the top left."""
    import av

    file = io.BytesIO()
    muxing = {"movflags": "frag_keyframe+empty_moov"} if options.pop("fragmented", False) else {}
    with av.open(file, "w", format=form, options=muxing) as container:
        stream = container.add_stream(codec, rate=Fraction(fps), options=options)
        stream.width, stream.height = size
        if rotation:
            stream.set_display_rotation(rotation)
        for at in range(frames):
            pixels = np.full((size[1], size[0], 3), 4 * (at % 50), np.uint8)
            pixels[:16, :16] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def part(source, kind="image"):
    """`source` is a URL, a file's bytes or a picture."""
    if isinstance(source, Image.Image):
        source = saved(source)
    if isinstance(source, bytes):
        source = f"data:{kind}/any;base64,{base64.b64encode(source).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": source}}


def asking(*parts, text="What is this?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
