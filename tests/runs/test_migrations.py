from pathlib import Path

from probe_resume.pipeline.runs.trial_folder import ClaimFiles

FORMAT_1 = Path(__file__).with_name("format-1")


def test_a_grade_of_format_1_keeps_its_signs_of_tampering(tmp_path):
    old = (FORMAT_1 / "run/trials/shop/scripted/0/claim-1.grade.json").read_text()
    claim = ClaimFiles(tmp_path / "claim-1")
    claim.grade_file.write_text(old.replace('"meddling":[]', '"meddling":["assert was replaced"]'))
    assert claim.grade().tamper_signs == ("assert was replaced",)
