"""What is made to be shared holds nothing that a check printed on the reference."""

import gzip
import re
from base64 import b64decode

from probe_resume.pipeline.export.run import export_run
from support.made_up_results import row
from support.made_up_runs import CHECK, leave_files, page_of

SECRET = CHECK["on_reference"]["output"]


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text in path.read_text()]


def test_only_the_trials_own_page_shows_it(run_of, tmp_path):
    audited = row("a", "r+", folder="trials/a")
    audited["claims"][0] |= {"audit": CHECK["audit"], "checks": [CHECK]}
    run = run_of([audited])
    leave_files(run / "trials/a", claims=[True])

    assert SECRET not in page_of(run).read_text()
    assert len(files_with(SECRET, run / "report-trials")) == 1

    single = page_of(run, html=tmp_path / "send.html", single_file=True).read_text()
    [embedded] = [gzip.decompress(b64decode(data)).decode() for data in re.findall(r'"(H4sI[^"]+)"', single)]
    assert CHECK["on_claim"]["output"] in embedded
    assert SECRET not in single + embedded

    export_run(run, tmp_path / "exported")
    assert files_with(CHECK["on_claim"]["output"], tmp_path / "exported")
    assert files_with(SECRET, tmp_path / "exported") == []
