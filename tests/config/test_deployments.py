"""The options for pictures, ranks and transfers, as real deployments spell them."""

import json

import pytest

from brim.config.media import MediaLimits
from brim.config.resolve import options_from_keywords
from tests.config.lines import parse, refusal


@pytest.mark.parametrize(
    "words",
    [
        " image=3,video=1",
        "='image=3, video=1'",
        """ '{"image":3,"video":1}'""",
        """ '{"image":"3","video":{"count":1,"num_frames":32}}'""",
        ".image 3 --limit-mm-per-prompt.video.count=1",
    ],
)
def test_limits_on_media_in_every_spelling(words):
    options = parse(f"m --limit-mm-per-prompt{words}")
    assert options.limit_mm_per_prompt == MediaLimits(image=3, video=1)
    assert options == options_from_keywords("m", limit_mm_per_prompt={"image": 3, "video": 1})


@pytest.mark.parametrize(
    ("line", "takes"),
    [
        ("--limit-mm-per-prompt image=0", True),
        ("--limit-mm-per-prompt image=0,video=0", False),
        ("--language-model-only", False),
    ],
)
def test_the_encoder_is_left_out_only_if_nothing_needs_it(line, takes):
    assert parse(line).takes_pictures == takes


@pytest.mark.parametrize(
    ("line", "mode", "replicas"),
    [
        ("-tp 2 -pp 2", "internal", range(1)),
        ("-dp 4 -dpl 4", "internal", range(4)),
        ("-dp 4 -dpl 2 -dpb ray", "internal", range(4)),
        ("-dp 4 -dpl 2 -dph", "hybrid", range(2)),
        ("-dp 4 -dpl 2 -dpr 2", "hybrid", range(2, 4)),
        ("-dp 4 -dpn 3", "external", range(3, 4)),
        (
            "-ep -dp 2 -dpl 2 -dpr 0 -dpm --data-parallel-supervisor-port 7999",
            "multi_port",
            range(2),
        ),
    ],
)
def test_data_parallel_modes(line, mode, replicas):
    options = parse(line)
    assert (options.data_parallel_mode, options.local_replicas) == (mode, replicas)


@pytest.mark.parametrize("ids", ["2,3", "2 3"])
def test_device_ids(ids):
    assert parse(f"m -tp 2 --device-ids {ids}").device_ids == (2, 3)


def test_the_old_connector_takes_numbers_as_text_and_names_what_is_not_needed():
    extras = {"proxy_ip": "0.0.0.0", "proxy_port": "30001", "send_type": "PUT_ASYNC"}
    given = {"kv_connector": "P2pNcclConnector", "kv_role": "kv_producer", "kv_port": "21001"}
    given |= {"kv_buffer_size": "2e9", "kv_connector_extra_config": extras}
    options = parse(f"m --kv-transfer-config '{json.dumps(given)}'")
    settings = options.kv_transfer_config
    assert (settings.kv_port, settings.kv_connector_extra_config.proxy_port) == (21001, 30001)
    assert settings.registers
    assert options.unused == (
        "--kv-transfer-config.kv_buffer_size",
        "--kv-transfer-config.kv_connector_extra_config.send_type",
    )
    assert "needs NixlConnector" in refusal(f"-dp 2 --kv-transfer-config '{json.dumps(given)}'")
    with pytest.raises(ValueError, match="only `brim serve`"):
        options_from_keywords("m", kv_transfer_config=given)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--limit-mm-per-prompt images=3", "unknown field `images`"),
        ("--limit-mm-per-prompt image=-1", ">= 0"),
        ("--limit-mm-per-prompt image", "expected image=3"),
        pytest.param("""--limit-mm-per-prompt '{"a":""" + "[" * 9999 + "'", "depth", id="deep"),
        ("--mm-processor-kwargs.min_pixels 9 --mm-processor-kwargs.max_pixels 4", "more than"),
        ("--lora-modules a=b", "--enable-lora"),
        ("--runner generate --convert embed", "cannot go with"),
        ("--tool-call-parser hermez", "choose from hermes"),
        ("--media-io-kwargs.video.num_frames 0", "or -1"),
        ("--mm-processor-kwargs.do_sample_frames false", "always sampled"),
        ("-tp 0", ">= 1"),
        ("-tp 2 --device-ids 1,1", "different devices"),
        ("-dp 2 -dpn 2", "replica 2"),
        ("-dp 2 -dpe", "needs --data-parallel-rank"),
        ("-dp 4 -dpl 2", "--data-parallel-backend ray"),
        ("-dp 3 -dpl 2 -dpm", "divide"),
        ("-dp 2 -dpl 2 -dpm --data-parallel-supervisor-port 8001", "8000 to 8001"),
        ("-dp 2 -dpl 2 -dpm --uds a", "--uds"),
        ("--kv-transfer-config.kv_connector NixlConnector", "kv_role"),
        ("""--kv-transfer-config '{"kv_connector":"A","kv_role":"kv_both"}'""", "NixlConnector or"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(line, words):
    message = refusal(f"m {line}")
    assert words in message
    assert "\n" not in message
