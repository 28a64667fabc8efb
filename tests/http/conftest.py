import pytest

from tests.support.checkpoints import tiny
from tests.support.server import FAULTY_FAKE, Server


@pytest.fixture(scope="session")
def server():
    """The fake model behind a tokenizer of single bytes and few words, with tool tokens."""
    with Server(tiny("qwen3_vl"), runner=FAULTY_FAKE) as running:
        yield running
