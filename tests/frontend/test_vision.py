"""From a chat with pictures to an answer, beside transformers' processors and models."""

import json
import re
import shutil
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from brim import LLM, SamplingParams
from brim.config.media import ProcessorSettings, VideoReading
from brim.errors import RequestError, SetupError
from brim.inputs.processors import load_processor
from brim.inputs.tokenizer import Tokenizer
from brim.inputs.video import Video
from brim.weights.files import ModelFiles
from tests.frontend.media import asking, clip, part, photo, saved
from tests.tiny import read_config
from tests.tiny_vision import tiny_vision_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(family):
        folder = tiny_vision_checkpoint(tmp_path_factory.mktemp(family), family)
        llm = loaded.enter_context(LLM(folder, max_num_batched_tokens=64, threads=1))
        return SimpleNamespace(folder=folder, llm=llm, qwen=family.startswith("qwen"))

    with ExitStack() as loaded:
        yield load


@pytest.fixture(scope="module", params=["qwen2_5_vl", "idefics3"])
def model(request, load):
    return load(request.param)


def answer(llm, *parts, **fields):
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True, **fields)
    [result] = llm.chat(asking(*parts), params, use_tqdm=False)
    return result


def their_gemma_inputs(folder, tokenizer, text, pictures, frames, times_s):
    cut = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
    inputs, video = dict(cut(pictures, return_tensors="pt")), cut(frames, return_tensors="pt")
    counts = map(int, inputs.pop("num_soft_tokens_per_image"))
    text = re.sub(r"<\|image\|>", lambda _: f"<|image>{'<|image|>' * next(counts)}<image|>", text)
    frame = f"<|image>{'<|video|>' * int(video.num_soft_tokens_per_image[0])}<image|>"
    text = text.replace("<|video|>", " ".join(f"00:{int(s):02} {frame}" for s in times_s))
    ids = tokenizer(text, return_tensors="pt").input_ids
    return inputs | {
        "pixel_values_videos": video.pixel_values,
        "video_position_ids": video.image_position_ids,
        "num_frames_per_video": torch.tensor([len(frames)]),
        "input_ids": ids,
        "mm_token_type_ids": (ids == 5) + 2 * (ids == 6),
    }


def their_inputs(folder, pictures, frames, times_s):
    """transformers' video processor needs torchvision, so a video is cut as pairs of pictures."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kinds = ["image"] * len(pictures) + ["video"] * bool(frames)
    chat = asking(*({"type": kind} for kind in kinds))
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    if (family := read_config(folder)["model_type"]) == "idefics3":
        cut = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Idefics3Processor(cut, tokenizer, image_seq_len=16)
        return dict(processor(pictures, text, return_tensors="pt"))
    if family == "gemma4":
        return their_gemma_inputs(folder, tokenizer, text, pictures, frames, times_s)
    cut = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = dict(cut(pictures, return_tensors="pt"))
    for grid in inputs["image_grid_thw"]:
        text = text.replace("<|image_pad|>", "\0" * int(grid.prod() // 4), 1)
    each = cut(frames, return_tensors="pt")
    pairs = each.pixel_values.view(len(frames) // 2, 2, -1, 3, 2, cut.patch_size**2)[..., 0, :]
    inputs["pixel_values_videos"] = pairs.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
    inputs["video_grid_thw"] = each.image_grid_thw[:1] * torch.tensor([len(pairs), 1, 1])
    pads, bracket = (
        "<|video_pad|>" * (pairs.shape[2] // 4),
        "<|vision_start|>{}<|vision_end|>".format,
    )
    video = bracket(pads * len(pairs))
    if family.startswith("qwen3"):
        means_s = np.mean(np.reshape(times_s, (-1, 2)), axis=1)
        video = "".join(f"<{mean_s:.1f} seconds>{bracket(pads)}" for mean_s in means_s)
    if family == "qwen2_5_vl":
        inputs["second_per_grid_ts"] = torch.tensor([2 / (len(frames) / 4.7)])
    text = text.replace(bracket("<|video_pad|>"), video)
    ids = tokenizer(text.replace("\0", "<|image_pad|>"), return_tensors="pt").input_ids
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == 5) + 2 * (ids == 6)}


@pytest.mark.parametrize(
    "family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4", "idefics3"]
)
def test_several_pictures_and_a_video_give_what_transformers_gives(load, family):
    model = load(family)
    pictures = [photo(300, 500), photo(500, 300, 1), photo(200, 20, 2)]
    parts, frames, numbers = list(map(part, pictures)), [], []
    if family != "idefics3":
        data = clip(11 if family == "gemma4" else 47, (130, 100))  # at ten frames a second
        numbers = torch.arange(0, 47, 47 / 8).int().tolist()  # two a second
        if family.startswith("qwen3"):
            numbers = np.linspace(0, 46, 9).round().astype(int).tolist()
            numbers.append(numbers[-1])
        if family == "gemma4":  # up to 32, however short it is
            numbers = list(range(11))
        frames = [frame for frame, _ in Video(data, 1 << 28).decode(numbers)]
        parts.append(part(data, "video"))
    inputs = their_inputs(model.folder, pictures, frames, [number / 10 for number in numbers])
    network = transformers.AutoModelForImageTextToText.from_pretrained(
        model.folder, dtype="float32"
    )
    how = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    ours = answer(model.llm, *parts)

    [output], length = ours.outputs, inputs["input_ids"].shape[1]
    assert ours.prompt_token_ids == inputs["input_ids"][0].tolist()
    # transformers follows our tokens, since random weights may leave two all but tied.
    how["prefix_allowed_tokens_fn"] = lambda _, ids: [output.token_ids[len(ids) - length]]
    theirs = network.generate(**inputs, **how, max_new_tokens=6, eos_token_id=None)
    expected = torch.cat(theirs.logits).log_softmax(-1)
    scores = [row[t].logprob for row, t in zip(output.logprobs, output.token_ids, strict=True)]
    np.testing.assert_allclose(scores, expected[range(6), output.token_ids], atol=5e-3)
    np.testing.assert_allclose(scores, expected.max(-1).values, atol=5e-3)


def test_pictures_that_differ_in_a_corner_do_not_share_their_cache(model):
    first, second = photo(224, 224), photo(224, 224)
    second.paste("red", (200, 200, 224, 224))
    chats = [asking(part(first)), asking(part(second))]
    model.llm.reset_prefix_cache()
    alone = []
    for chat in chats:
        alone += model.llm.chat(chat, GREEDY, use_tqdm=False)
        model.llm.reset_prefix_cache()

    together = model.llm.chat(chats, GREEDY, use_tqdm=False)
    again = [model.llm.chat(chat, GREEDY, use_tqdm=False)[0] for chat in chats]

    assert alone[0].outputs != alone[1].outputs
    assert [it.outputs for it in together + again] == [it.outputs for it in alone * 2]
    assert all(it.num_cached_tokens >= 64 for it in again)


def test_a_picture_in_memory_in_a_file_or_turned_by_its_tags_is_the_same(model):
    picture, exif = photo(96, 64), Image.Exif()
    exif[0x0112] = 6
    sideways = saved(picture.transpose(Image.Transpose.ROTATE_90), exif=exif)
    expected, pixels = answer(model.llm, part(picture)), np.asarray(picture)

    for same in (part(sideways), {"type": "image_pil", "image_pil": picture}):
        assert answer(model.llm, same).outputs == expected.outputs
    for same in (picture, [picture], pixels, torch.tensor(pixels).permute(2, 0, 1).float()):
        prompt = {"prompt": expected.prompt, "multi_modal_data": {"image": same}}
        assert model.llm.generate(prompt, GREEDY, use_tqdm=False)[0].outputs == expected.outputs


@pytest.mark.parametrize("size", [(1, 1), (30000, 1), (2, 9000)])
def test_a_picture_of_any_shape_is_answered(model, size):
    assert len(answer(model.llm, part(Image.new("L", size))).outputs[0].token_ids) == 6


def test_short_clips_and_frames_in_memory_are_answered(model):
    if not model.qwen:
        with pytest.raises(RequestError, match="takes no video"):
            answer(model.llm, part(clip(3), "video"))
        return
    results = [answer(model.llm, part(clip(count), "video")) for count in (1, 3, 25)]
    frames = np.stack([frame for frame, _ in Video(clip(25), 1 << 28).decode([0, 6, 12, 18])])
    data = {"video": (frames, {"fps": 10, "total_num_frames": 25})}
    prompt = {"prompt": results[2].prompt, "multi_modal_data": data}

    assert [it.prompt_token_ids.count(6) for it in results] == [6, 6, 12]
    assert model.llm.generate(prompt, GREEDY, use_tqdm=False)[0].outputs == results[2].outputs


def test_settings_change_the_size_or_are_refused(model):
    small, other = {"max_pixels": 28 * 28 * 16}, {"do_image_splitting": False}
    ours, foreign = (small, other) if model.qwen else (other, small)

    result = answer(model.llm, part(photo(400, 400)), mm_processor_kwargs=ours)

    assert result.prompt_token_ids.count(5 if model.qwen else 3) == 16
    for wrong in (foreign, {"sharpen": 1}, {"size": {"longest_edge": -1}}, {"max_pixels": 10**7}):
        with pytest.raises(RequestError, match=next(iter(wrong))):
            answer(model.llm, part(photo(8, 8)), mm_processor_kwargs=wrong)


def test_gemma_takes_a_number_of_tokens_within_the_plan(load):
    llm, picture = load("gemma4").llm, part(photo(400, 400))

    fitting = answer(llm, picture, mm_processor_kwargs={"max_soft_tokens": 70})
    thin = answer(llm, part(Image.new("L", (30000, 1))))

    assert [it.prompt_token_ids.count(5) for it in (fitting, thin)] == [64, 70]
    for wrong in ({"max_soft_tokens": 140}, {"max_soft_tokens": 71}, {"max_pixels": 9}):
        with pytest.raises(RequestError, match=next(iter(wrong))):
            answer(llm, picture, mm_processor_kwargs=wrong)


def test_bad_media_is_refused_and_the_engine_lives(model):
    typed = {"type": "text", "text": "<|image_pad|>" if model.qwen else "<image>"}
    good = part(photo(900, 900))
    cases = {
        "placeholder": [good, typed],
        "not a JPEG": [part(b"<html>")],
        "could not be read": [part(saved(photo(99, 99))[:999])],
        "could need": [part(saved(Image.new("P", (7000, 7000))))],
        "maximum context length": [good] * 30,
        "must begin": [part("cat.jpg")],
        "base64": [part("data:image/png;base64,A")],
        "needs": [{"type": "image_url", "image_url": {}}],
    }
    for words, parts in cases.items():
        with pytest.raises(RequestError, match=words):
            answer(model.llm, *parts)

    assert answer(model.llm, typed).outputs[0].finish_reason == "length"


@pytest.fixture(scope="module")
def processors(model, tmp_path_factory):
    folder = shutil.copytree(model.folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    files, limits = ModelFiles(folder), SimpleNamespace(max_media_tokens=1024, max_model_len=2048)
    if not model.qwen:  # a size that is no whole number of tiles
        settings = files.json("preprocessor_config.json") | {"size": {"longest_edge": 150}}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    kind = "Qwen2VL" if model.qwen else "Idefics3"
    theirs = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
    return load_processor(read_config(folder), files, Tokenizer.load(files), limits), theirs


@pytest.mark.parametrize(("name", "value"), [("image_std", "[1, 0, 1]"), ("do_resize", "false")])
def test_a_checkpoints_bad_setting_is_named(model, tmp_path, name, value):
    (tmp_path / "preprocessor_config.json").write_text(f'{{"{name}": {value}}}')

    with pytest.raises(SetupError, match=rf"preprocessor_config\.json.*{name}"):
        load_processor(read_config(model.folder), ModelFiles(tmp_path), None, None)


@settings(max_examples=12)
@given(width=st.integers(7, 1300), height=st.integers(7, 1300))
@example(width=42, height=70)
def test_every_size_gives_the_references_pixels(model, processors, width, height):
    (ours, theirs), picture, asked = processors, photo(width, height), ProcessorSettings()
    expected = theirs([picture], do_rescale=False, do_normalize=False, return_tensors="np")

    pieces = ours.expand(ours.resize(picture, ours.fit(picture.size, asked)), asked).pieces

    pixels = np.array([Image.frombytes("RGB", it.size, it.frames[0]) for it in pieces])
    assert pixels[..., 0].size == ours.pixels(ours.fit((height, width), asked), asked)
    if model.qwen:
        _, rows, columns = expected.image_grid_thw[0] // 2
        patches = pixels.reshape(rows, 2, 14, columns, 2, 14, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        wanted = expected.pixel_values.reshape(-1, 3, 2, 196)[:, :, 0]
        np.testing.assert_array_equal(patches.reshape(wanted.shape), wanted)
    else:
        np.testing.assert_array_equal(pixels.transpose(0, 3, 1, 2), expected.pixel_values[0])


@pytest.mark.parametrize("model", ["qwen2_5_vl"], indirect=True)
def test_frames_are_sampled_by_rate_or_by_number(processors):
    def count(frames, **asked):
        return len(processors[0].sample(frames, 30, VideoReading(**asked)))

    assert [count(frames) for frames in (1, 3, 30, 300, 18000)] == [1, 2, 4, 20, 32]
    assert (count(18000, fps=1), count(18000, fps=9), count(300, num_frames=64)) == (600, 768, 64)
