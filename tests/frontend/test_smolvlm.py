"""A real model reads a word from pictures as people save them."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont, ImageOps

from brim import LLM, SamplingParams
from tests.frontend.media import asking, part, saved

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written in the image?"
GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=0)


def sign():
    image = Image.new("L", (384, 192), "white")
    ImageDraw.Draw(image).text((192, 96), "RIVER", font=ImageFont.load_default(96), anchor="mm")
    return image


def forms():
    """All but the first are lossless, so they reach the model as the very same pixels."""
    grey, exif = sign(), Image.Exif()
    exif[0x0112] = 8
    ink = Image.merge("RGBA", [Image.new("L", grey.size)] * 3 + [ImageOps.invert(grey)])
    sideways = grey.transpose(Image.Transpose.ROTATE_270)
    return {
        "turned CMYK JPEG": saved(sideways.convert("CMYK"), "JPEG", exif=exif),
        "grey PNG": saved(grey),
        "black ink on transparent black": saved(ink),
        "16-bit PNG": saved(Image.fromarray(np.asarray(grey, np.uint16) * 257)),
        "palette GIF": saved(grey.convert("P"), "GIF"),
        "WebP": saved(grey, "WEBP", lossless=True),
        "BMP": saved(grey.convert("RGB"), "BMP"),
        "turned TIFF": saved(sideways, "TIFF", exif=exif),
    }


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, max_model_len=512, mm_processor_kwargs={"do_image_splitting": False}) as llm:
        yield llm


@pytest.mark.parametrize("form", forms())
def test_the_word_is_read(llm, form):
    [result] = llm.chat(asking(part(forms()[form]), text=QUESTION), GREEDY, use_tqdm=False)

    assert "river" in result.outputs[0].text.lower()


def test_the_answer_is_transformers(llm):
    [ours] = llm.chat(asking(part(sign()), text=QUESTION), GREEDY, use_tqdm=False)
    [output] = ours.outputs
    cut = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL, do_image_splitting=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(cut, tokenizer, image_seq_len=64)
    inputs = processor([sign()], ours.prompt, return_tensors="pt")
    network = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")

    ids = torch.tensor([ours.prompt_token_ids + output.token_ids[:-1]])
    with torch.no_grad():
        logits = network(ids, pixel_values=inputs.pixel_values).logits[0, -len(output.token_ids) :]

    assert ours.prompt_token_ids == inputs.input_ids[0].tolist()
    best = logits.log_softmax(-1).max(-1)
    assert output.token_ids == best.indices.tolist()
    assert output.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=0.02)
