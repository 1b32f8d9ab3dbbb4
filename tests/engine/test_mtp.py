"""A checkpoint's own head drafts what transformers' `MtpModel`, given the same files, predicts."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from brim.config.resolve import options_from_keywords
from brim.engine.messages import Media, Sampling, Speculation, Submit
from brim.engine.prediction import Prediction
from brim.errors import SetupError
from brim.memory.device import Device
from brim.memory.planner import make_plan
from tests.engine.rig import cpu_engine, results, share_accepted
from tests.engine.toy import packed
from tests.models.scoring import random_tokens
from tests.tiny import edit_config, read_config, tiny_checkpoint
from tests.tiny_vision import tiny_vision_checkpoint

HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
QWEN = "mtp.", "layers.0.", "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
DEEPSEEK = "model.layers.2.", "", "eh_proj", ("enorm", "hnorm", "shared_head.norm")


def with_head(folder, family):
    """Its tensors have the published names. Its layer is another random model's last."""
    qwen = family.startswith("qwen")
    (at, layer, merge, norms), fields = (QWEN, HYBRID) if qwen else (DEEPSEEK, {})
    tensors = load_file(tiny_checkpoint(folder, family, **fields) / "model.safetensors")
    other = tiny_checkpoint(folder / "other", family, seed=1, **fields)
    for name, tensor in load_file(other / "model.safetensors").items():
        if ".layers.1." in name:
            tensors[at + layer + name.partition(".layers.1.")[2]] = tensor
    torch.manual_seed(0)
    tensors[f"{at}{merge}.weight"] = torch.randn(64, 128) / 11
    tensors |= {f"{at}{name}.weight": torch.randn(64) / 3 + (not qwen) for name in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return edit_config(
        folder, **{"mtp_num_hidden_layers" if qwen else "num_nextn_predict_layers": 1}
    )


def reference(folder):
    """From a text and a draft, the logits for each of the draft's tokens."""
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    network = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    network._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]
    network.config.num_mtp_layers = 1
    if hasattr(network.config, "mtp_num_hidden_layers"):
        network.config.mtp_layer_types = ["full_attention"]
    head = MtpModel.from_pretrained(network)

    @torch.no_grad()
    def logits(text, draft):
        hidden = network.model(torch.tensor([text[:-1]])).last_hidden_state
        for done in range(len(draft)):
            ids = torch.tensor([text[1:] + draft[:done]])
            last = head.forward_layer(0, hidden, torch.arange(ids.shape[1])[None], None, ids)[
                :, -1:
            ]
            hidden = torch.cat([hidden, last], 1)
            yield network.lm_head(last)[0, 0]

    return logits


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3", "glm4_moe"])
def test_the_head_drafts_what_transformers_predicts_and_changes_no_answer(tmp_path, family):
    folder, made, drafts = with_head(tmp_path, family), [], Prediction.drafts
    submits = [
        Submit(i, packed(random_tokens(length)), Sampling(8, temperature=0, logprobs=1))
        for i, length in enumerate([1, 60, 29])
    ]

    def noted(self, counts):
        for sequence, draft in (found := drafts(self, counts)).items():
            made.append((sequence.tokens.tolist(), draft[:]))
            if len(made) % 2:  # a random head is never right, so give it some luck
                draft[0] = plain[sequence.request, 0][0][sequence.generated]
        return found

    plain, *_ = results(cpu_engine(folder), submits)
    with patch.object(Prediction, "drafts", noted):
        drafted, right, wrong = results(cpu_engine(folder, Speculation("mtp", 3)), submits)

    assert drafted == plain and right > 3 and wrong > 3
    logits = reference(folder)
    for text, draft in made:
        for row, token in zip(logits(text, draft), draft, strict=True):
            assert row.max() - row[token] < 0.01
    assert max(len(draft) for _, draft in made) == 3


def test_a_rounded_head_reads_a_prompt_with_a_picture(tmp_path):
    folder = tiny_vision_checkpoint(tmp_path, "qwen3_5", mtp_num_hidden_layers=1)
    side = 14 * read_config(folder)["vision_config"]["patch_size"]
    picture = Media(3, b"", side, side, [bytes(range(3)) * side**2], (0, 0, 0), (1, 1, 1))
    request = Submit(
        0, packed(random_tokens(60)), Sampling(20, seed=0, logprobs=1), media=[picture]
    )

    (plain, *_), (drafted, right, wrong) = (
        results(cpu_engine(folder, each, random_weights=True, quantization="int8"), [request])
        for each in (None, Speculation("mtp", 3))
    )

    assert drafted == plain and right + wrong > 10


def with_twin(folder):
    """A model of one layer whose head is a copy of it, which misses only the first token."""
    tiny_checkpoint(folder, "glm4_moe", num_hidden_layers=1, first_k_dense_replace=0)
    tensors = load_file(folder / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    table /= table.square().mean(1, keepdim=True).sqrt()
    own = {
        name.removeprefix("model.layers.0."): x for name, x in tensors.items() if "layers.0" in name
    }
    own |= {"enorm.weight": torch.ones(64), "hnorm.weight": torch.ones(64)}
    own |= {"eh_proj.weight": torch.eye(64, 128)}
    own |= {"shared_head.norm.weight": tensors["model.norm.weight"]}
    tensors |= {f"model.layers.1.{name}": x.clone() for name, x in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return edit_config(folder, num_nextn_predict_layers=1)


def test_shards_draft_with_a_divided_head_and_the_samples_own_randomness(tmp_path):
    body = {"prompt": random_tokens(150), "max_tokens": 80, "seed": 0, "n": 2, "logprobs": 1}

    assert share_accepted(with_twin(tmp_path), "mtp", body | {"ignore_eos": True}, "-tp", 2) > 0.6


def plan(config, **options):
    return make_plan(options_from_keywords("any", **options), config, Device("cpu", "", 8 << 30))


def test_the_head_is_a_line_of_the_plan_or_is_refused(tmp_path, tiny_model):
    config, mtp = read_config(with_head(tmp_path, "glm4_moe")), {"method": "mtp"}

    plain, drafting = plan(config), plan(config, speculative_config=mtp)

    assert "speculation" not in plain.lines
    assert drafting.lines["weights"] == pytest.approx(plain.lines["weights"], rel=0.01)
    assert drafting.lines["speculation"] > plain.lines["weights"] / 4
    for changed, options, reason in [
        (read_config(tiny_model), {}, "this family has none"),
        (config | {"num_nextn_predict_layers": 0}, {}, "no num_nextn_predict_layers"),
        (config, {"pipeline_parallel_size": 2}, "cannot go with"),
        (config, {"convert": "embed"}, "is for generating"),
    ]:
        with pytest.raises(SetupError, match=reason):
            plan(changed, speculative_config=mtp, **options)
