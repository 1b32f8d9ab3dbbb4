"""Vision models give what transformers gives, from pixels that need no resizing."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from brim.engine.messages import Media
from brim.errors import SetupError
from brim.models import build_model
from tests.models.scoring import (
    Loaded,
    matrices,
    mean_error,
    network_scores,
    random_tokens,
    unread_tensors,
)
from tests.models.test_config import ODD
from tests.tiny import PARTICULAR, SIZES, edit_config, randomised, read_config
from tests.tiny_quantized import DESCRIPTIONS, quantize
from tests.tiny_vision import TOWERS, tiny_vision_checkpoint

MEAN, DEVIATION = (120.0, 110.0, 100.0), (60.0, 70.0, 80.0)
START, END, IMAGE, VIDEO = 3, 4, 5, 6
WORDS = [token for token in random_tokens(80) if token > 50]


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


def media(start, frames):
    planes = [frame.tobytes() for frame in frames]
    return Media(start, planes[0][:32], *frames.shape[1:3], planes, MEAN, DEVIATION)


def normalised(frames):
    return torch.tensor((frames - np.array(MEAN)) / DEVIATION).float().permute(0, 3, 1, 2)


def qwen_patches(frames, size):
    """[patches, channel, frame, row, column] of one frame or two, as transformers cuts them."""
    cut = Qwen2VLImageProcessorPil(
        do_resize=False, patch_size=size, image_mean=MEAN, image_std=DEVIATION
    )
    both = cut([frames[0], frames[-1]], do_rescale=False, return_tensors="pt").pixel_values
    return torch.stack(both.view(2, -1, 3, 2, size, size)[:, :, :, 0].unbind(), dim=2).flatten(1)


def qwen_prompt(family, size):
    """Two images and a video of six frames, whose sizes are no whole number of windows."""
    tokens, items = WORDS[:5], []
    images = [noise(1, 12 * size, 20 * size), noise(1, 4 * size, 2 * size)]
    video = list(noise(3, 2, 10 * size, 6 * size))
    clips = [video] if size == 14 else [[pair] for pair in video]  # Qwen3 puts text between pairs
    for kind, group in ((IMAGE, images[:1]), *((VIDEO, x) for x in clips), (IMAGE, images[1:])):
        tokens = [*tokens, START]
        for frames in group:
            items.append(media(len(tokens), frames))
            tokens += [kind] * (frames[0, ..., 0].size // (2 * size) ** 2)
        tokens += [END, *WORDS[len(items) :][:20]]
    ids = torch.tensor([tokens])
    inputs = {
        "pixel_values": torch.cat([qwen_patches(frames, size) for frames in images]),
        "pixel_values_videos": torch.cat([qwen_patches(frames, size) for frames in video]),
        "image_grid_thw": torch.tensor([[1, 12, 20], [1, 4, 2]]),
        "video_grid_thw": torch.tensor([[3, 10, 6]]),
        "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO),
    }
    return tokens, items, inputs


def gemma_prompt(family, size):
    """The first picture has more tokens than a window, and crosses the end of a block."""
    tokens, items, pixels, places = WORDS[:5], [], [], []
    side, unified = 3 * size, family == "gemma4_unified"
    for rows, columns in ((5, 7), (3, 1), (2, 4)):
        frames = noise(1, rows * side, columns * side)
        items.append(media(len(tokens) + 1, frames))
        tokens = [*tokens, START, *[IMAGE] * (rows * columns), END, *WORDS[len(items) :][:20]]
        values, each = normalised(frames)[0], side if unified else size
        patches = values.unfold(1, each, each).unfold(2, each, each).permute(1, 2, 3, 4, 0)
        pixels.append((patches if unified else patches / 2 + 0.5).flatten(2).flatten(0, 1))
        places.append(torch.cartesian_prod(*map(torch.arange, patches.shape[:2])).flip(1))
    inputs = {
        "pixel_values": pad_sequence(pixels, batch_first=True),
        "image_position_ids": pad_sequence(places, batch_first=True, padding_value=-1),
        "mm_token_type_ids": (torch.tensor([tokens]) == IMAGE).long(),
    }
    return tokens, items, inputs


def idefics_prompt(family, size):
    tokens, items, tiles = WORDS[:5], [], noise(7, 1, 64, 64)
    for tile in tiles:
        items.append(media(len(tokens), tile))
        tokens = tokens + [3] * 16 + WORDS[len(items) :][:9]
    return tokens, items, {"pixel_values": normalised(tiles[:, 0])[None]}


def logits(network, ids, **inputs):
    """Gemma 4 12B's `forward` opens every layer to a whole picture, though the masks that
    transformers makes for its `generate`, and vLLM's, open only those with a window.
    """
    if network.config.model_type == "gemma4_unified":
        shape = torch.zeros(*ids.shape, 1, dtype=network.dtype)
        inputs["attention_mask"] = network.create_masks_for_generate(
            network.config, shape, None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return network(ids, **inputs).logits[0].float()


class Case:
    """transformers' scores of the words of a prompt, in float32 and in bfloat16."""

    def __init__(self, folder):
        config, self.folder = read_config(folder), folder
        family, size = config["model_type"], config["vision_config"]["patch_size"]
        prompt = {"qwen": qwen_prompt, "gemm": gemma_prompt, "idef": idefics_prompt}[family[:4]]
        self.tokens, items, inputs = prompt(family, size)
        ids, self.request, found = torch.tensor([self.tokens]), {"media": items}, []
        self.words = np.array(self.tokens[1:]) > 50
        for dtype in ("float32", "bfloat16"):
            network = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
            logprobs = logits(network, ids, **inputs)[:-1].log_softmax(-1)
            found.append(logprobs.gather(1, ids[0, 1:, None])[self.words, 0].numpy())
        self.exact, self.halved = found
        if prompt is qwen_prompt:
            grids = {name: value for name, value in inputs.items() if "pixel" not in name}
            positions = network.model.get_rope_index(ids, **grids)[0][:, 0].T
            self.request["positions"] = positions.int().numpy().tobytes()

    def scores(self, backend, folder=None, **options):
        loaded = Loaded(folder or self.folder, backend, media_tokens=64, **options)
        return loaded.scores(self.tokens, **self.request)[self.words]


@pytest.fixture(scope="module", params=TOWERS)
def case(request, tmp_path_factory):
    return Case(tiny_vision_checkpoint(tmp_path_factory.mktemp(request.param), request.param))


@pytest.mark.parametrize("step_tokens", [512, 7])
def test_the_reference_back_end_matches_float32(case, step_tokens):
    whole = 35 if read_config(case.folder)["model_type"].startswith("gemma") else 0  # a picture
    scores = case.scores("reference", step_tokens=max(step_tokens, whole))

    np.testing.assert_allclose(scores, case.exact, atol=2e-4)


def test_the_cpu_is_closer_than_bfloat16_and_the_same_in_any_steps(case):
    whole, chunked = (case.scores("cpu", step_tokens=count) for count in (512, 64))

    assert mean_error(whole, case.exact) <= mean_error(case.halved, case.exact)
    np.testing.assert_array_equal(chunked, whole)


@pytest.mark.parametrize("case", ["gemma4"], indirect=True)
def test_a_prefix_that_ends_inside_a_picture_is_reused(case):
    loaded, at = Loaded(case.folder, media_tokens=64), 50  # its first block ends in the picture
    request = {"media": case.request["media"][:1]}
    loaded.run([*case.tokens[:42], *WORDS[:8]], request, max_tokens=1)

    only = {"allowed_token_ids": [case.tokens[at]], "logprobs": 0}
    [output] = loaded.run(case.tokens[:at], request, max_tokens=1, **only)

    assert output.cached_tokens == 32
    score = np.frombuffer(output.logprobs.logprobs, np.float32)
    np.testing.assert_allclose(score, case.exact[case.words[: at - 1].sum()], atol=2e-4)


@pytest.mark.parametrize(
    ("case", "blocks"), [("qwen3_vl", 20), ("qwen3_5", 20), ("gemma4", 16)], indirect=["case"]
)
def test_requests_with_pictures_get_the_same_bits_after_preemption(case, blocks):
    prompts = [[word, *case.tokens[1:]] for word in WORDS[:2]]

    (alone, never), (crowded, preemptions) = (
        Loaded(case.folder, "cpu", step_tokens=40, media_tokens=64, **options).crowd(
            prompts, **case.request
        )
        for options in ({}, {"seats": 2, "blocks": blocks})
    )

    assert preemptions > never == 0
    assert crowded == alone


def test_a_tower_that_neither_clips_nor_opens_attention(tmp_path):
    plain = {"use_clipped_linears": False, "standardize": False}
    tiny_vision_checkpoint(tmp_path, "gemma4", vision=plain, use_bidirectional_attention=None)
    case = Case(tmp_path)

    np.testing.assert_allclose(case.scores("reference", step_tokens=7), case.exact, atol=2e-4)


@pytest.mark.parametrize("case", ["gemma4"], indirect=True)
def test_queries_and_keys_must_clip_their_one_input_alike(case, tmp_path):
    path = shutil.copytree(case.folder, tmp_path / "model") / "model.safetensors"
    name = "model.vision_tower.encoder.layers.0.self_attn.k_proj.input_max"
    save_file(load_file(case.folder / path.name) | {name: torch.tensor(9.0)}, path)

    with pytest.raises(SetupError, match=r"k_proj\.input_max differs from .*q_proj"):
        Loaded(path.parent, media_tokens=64)


def test_a_tower_can_be_quantized_on_load(case):
    rounded, other = case.scores("reference", quantization="int8"), np.roll(case.exact, 1)

    assert 2e-4 < mean_error(rounded, case.exact) < mean_error(other, case.exact) / 5


def test_exactly_the_saved_tensors_are_read(case):
    assert unread_tensors(case.folder, media_tokens=64) == set()


def test_the_names_that_transformers_uses_in_memory_load_too(case, tmp_path):
    tiny_vision_checkpoint(tmp_path, read_config(case.folder)["model_type"], published=False)

    np.testing.assert_allclose(case.scores("reference", tmp_path), case.exact, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen2_vl", "gptq-int8"),
        ("qwen2_5_vl", "fp8-dynamic"),
        ("qwen3_vl", "gptq-int8"),
        ("gemma4", "fp8-dynamic"),
    ],
)
def test_a_quantized_decoder_beside_a_tower_of_floats(tmp_path, family, kind):
    folder = tiny_vision_checkpoint(tmp_path / "model", family)
    case = Case(quantize(folder, kind))

    np.testing.assert_allclose(case.scores("reference", folder), case.exact, atol=2e-4)
    assert mean_error(case.scores("cpu", folder), case.exact) <= mean_error(case.halved, case.exact)


FP8_DECODER = DESCRIPTIONS["fp8-block"] | {"ignored_layers": ["model.visual"]}


@pytest.mark.parametrize("quantized", [False, True])
def test_experts_that_were_saved_transposed_load(tmp_path, quantized):
    folder = twin = tiny_vision_checkpoint(tmp_path / "a", "qwen3_vl_moe", moe_intermediate_size=96)
    if quantized:
        twin = quantize(folder, "fp8-block")
        edit_config(folder, quantization_config=FP8_DECODER)
    case, tensors = Case(twin), load_file(folder / "model.safetensors")
    turned = {k: (v.mT if ".experts." in k else v).clone().contiguous() for k, v in tensors.items()}
    save_file(turned, folder / "model.safetensors")

    np.testing.assert_allclose(case.scores("reference", folder), case.exact, atol=2e-4)


def test_gemma_3_reads_its_text_from_beside_its_tower(tmp_path):
    text = SIZES | PARTICULAR["gemma3_text"]
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=TOWERS["idefics3"])
    network = randomised(AutoModelForImageTextToText.from_config(config))
    network.save_pretrained(tmp_path)

    scores = Loaded(tmp_path).scores(WORDS)

    np.testing.assert_allclose(scores, network_scores(network, WORDS), atol=2e-4)
    assert all(name.startswith(("vision_tower", "multi_")) for name in unread_tensors(tmp_path))


def test_the_published_flat_config_is_the_same_model(tmp_path):
    case = Case(tiny_vision_checkpoint(tmp_path))
    flat = read_config(tmp_path)["text_config"] | {"model_type": "qwen2_vl", "rope_theta": 1e3}
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": [4, 2, 2]}
    edit_config(tmp_path, without=["text_config", "rope_parameters"], **flat)

    np.testing.assert_allclose(case.scores("reference"), case.exact, atol=2e-4)


QWEN = {"model_type": "qwen2_vl", "vocab_size": 8, "hidden_size": 1024, "intermediate_size": 8}
QWEN |= {"num_hidden_layers": 1, "num_attention_heads": 8, "vision_config": {"depth": 1}}
LINEAR = {"group_0": {"targets": ["Linear"], "weights": {"type": "float"}}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def test_an_override_reaches_a_nested_decoder():
    nested = {
        "model_type": "qwen2_vl",
        "text_config": QWEN | {"rope_parameters": {"rope_theta": 9}},
    }
    changes = {"rope_theta": 500, "max_position_embeddings": 77}

    assert build_model(nested | changes).rope == build_model(QWEN | changes).rope


@pytest.mark.parametrize(
    "described",
    [
        {"quant_method": "awq", "modules_to_not_convert": ["visual"]},
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "fp8", "modules_to_not_convert": ["model.visual"]},
        COMPRESSED | {"config_groups": LINEAR, "ignore": ["re:visual.*", "lm_head"]},
        COMPRESSED | {"config_groups": LINEAR, "ignore": ["re:model.visual.*", "lm_head"]},
    ],
)
def test_a_tower_that_was_left_unquantized_is_read_as_floats(described):
    used = matrices(build_model(QWEN | {"quantization_config": described}))

    quantized = {matrix.parts[0].name[:13] for matrix in used if matrix.form.code != "float"}
    assert quantized == {"model.layers."}
    assert sum(matrix.parts[0].name.startswith("visual.") for matrix in used) == 7


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"vision_config": {"num_heads": 7}}, "1280.*7 heads"),
        ({"vision_config": {"hidden_act": "relu"}}, "'relu'"),
        ({"vision_config": {"in_channels": 1}}, "in_channels"),
        ({"vision_config": [1]}, "vision_config"),
        ({"model_type": "qwen2_5_vl", "vision_config": {"window_size": 14}}, "window_size"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}, "mrope_section"),
    ],
)
def test_a_tower_that_is_not_built_is_refused_by_name(fields, message):
    with pytest.raises(SetupError, match=message):
        build_model(QWEN | fields)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(list(TOWERS)), st.data())
def test_an_odd_value_in_a_tower_is_used_or_refused(family, data):
    names = st.sampled_from([*TOWERS[family], "patch_size", "spatial_merge_size", "window_size"])
    tower = TOWERS[family] | data.draw(st.dictionaries(names, ODD, max_size=2))
    with suppress(SetupError):
        assert matrices(build_model(QWEN | {"model_type": family, "vision_config": tower}))
