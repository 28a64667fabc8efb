import json
import os
import time

from benchmarks.gpu.parts import Report


def part(ending):
    yield {"found": 1}
    if ending == "dies":
        os._exit(1)
    if ending == "hangs":
        time.sleep(600)
    yield {"status": ending}


def test_a_part_that_dies_hangs_or_fails_keeps_its_rows_and_stops_no_other(tmp_path, capsys):
    report = Report(tmp_path / "results.json", seconds=5)
    for ending in ("dies", "hangs", "fail", "pass"):
        report.run(ending, part, ending)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert [own["status"] for own in saved.values()] == ["fail", "timeout", "fail", "pass"]
    assert [own["rows"][0] for own in saved.values()] == [{"found": 1}] * 4
    assert report.failed == ["dies", "hangs", "fail"]
    assert capsys.readouterr().out.count("found=1") == 4
