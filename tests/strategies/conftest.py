import pytest

from support.arms import player


@pytest.fixture
def play(initial, tmp_path):
    with player(initial, tmp_path) as play:
        yield play
