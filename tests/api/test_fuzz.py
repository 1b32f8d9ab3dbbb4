"""No request gives a 500."""

import pytest

from tests.api.fuzz import GOOD, fuzz


def test_every_route_that_takes_a_body_is_fuzzed(parrot):
    paths = parrot.json("/openapi.json")["paths"]

    assert {it for it in paths if "requestBody" in paths[it].get("post", {})} - GOOD.keys() <= {
        "/scale_elastic_ep"
    }


@pytest.mark.parametrize("path", GOOD)
def test_no_request_gives_a_500(parrot, path):
    fuzz(parrot, path, GOOD[path], 150)
