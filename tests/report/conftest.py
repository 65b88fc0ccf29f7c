import pytest

from support.made_up_runs import write_run


@pytest.fixture
def run_of(tmp_path):
    """Write rows as a run folder."""
    return lambda rows, name="run": write_run(tmp_path / name, rows)
