"""What a release has offered or stored, every later one still offers and opens."""

import pytest

from tests.support.interface import offered
from tests.support.server import ROOT
from vlserve.batches import database
from vlserve.convert import output
from vlserve.journal import records
from vlserve.serving import store

SAMPLES = ROOT / "tests/samples"


def test_nothing_that_was_released_is_withdrawn(server):
    """A release's file has the lines that it added."""
    today = offered(server.http)
    for release in ("0.1.0", "0.2.0"):
        promised = (SAMPLES / f"interface/{release}.txt").read_text().splitlines()
        assert [line for line in promised if line not in today] == []


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("capture", records),
        ("bundle", records),
        ("batch-store", database),
        ("responses", store),
        ("convert", output),
    ],
)
def test_every_version_of_a_stored_format_has_a_sample(name, module):
    kept = {folder.name for folder in SAMPLES.glob(f"{name}-v*")}
    assert kept == {f"{name}-v{version}" for version in range(1, module.VERSION + 1)}
