from types import SimpleNamespace

import pynvml
import pytest

from brim.ops.cuda.card import Card, find_cards


@pytest.fixture
def two_cards(monkeypatch):
    def memory(card, version):
        return SimpleNamespace(total=100 + card, reserved=10, free=50)

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": ["GPU-aaaa-1", "GPU-bbbb-2"].__getitem__,
        "nvmlDeviceGetName": ["A10", "H100"].__getitem__,
        "nvmlDeviceGetCudaComputeCapability": [(8, 6), (9, 0)].__getitem__,
        "nvmlDeviceGetMemoryInfo": memory,
    }.items():
        monkeypatch.setattr(pynvml, name, function)


@pytest.mark.parametrize(
    ("visible", "name"),
    [("0", "A10"), ("1,0", "H100"), ("GPU-bb", "H100"), ("", None), ("-1", None), ("2,0", None)],
)
def test_the_first_visible_card_is_found(two_cards, monkeypatch, visible, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    card = next(iter(find_cards()), None)
    assert (card and card.name) == name


@pytest.mark.parametrize(("visible", "names"), [("1,0", ["H100", "A10"]), ("1,7,0", ["H100"])])
def test_cards_keep_their_order_up_to_one_that_is_missing(two_cards, monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.name for card in find_cards()] == names


def test_what_the_driver_reserves_is_not_part_of_the_total(two_cards, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert find_cards()[0] == Card("A10", "GPU-aaaa-1", 90, 50, (8, 6))
