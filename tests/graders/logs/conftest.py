import pytest

_OURS = {"PASSED": "passed", "FAILED": "failed", "ERROR": "failed", "SKIPPED": "skipped", "XFAIL": "xfailed"}


@pytest.fixture(scope="session")
def official():
    """The swebench package's reading of a log, in our words."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHON_DOTENV_DISABLED", "1")
        from swebench.harness.log_parsers import PARSER_REGISTRY

    return lambda parser, log: {
        test: _OURS[word] for test, word in PARSER_REGISTRY[parser](log, None).items()
    }
