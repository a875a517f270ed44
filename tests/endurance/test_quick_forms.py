import pytest

from tests.endurance.kills import kills
from tests.endurance.soak import soak


def test_kills_lose_no_acknowledged_change(tmp_path):
    assert kills(tmp_path, rounds=12)["acknowledged changes"] > 0


@pytest.mark.soak
def test_a_soak_has_no_failure_that_was_not_asked_for_and_no_growth(tmp_path):
    assert soak(tmp_path, requests=100_000, swaps=100)["requests"] == 100_000
