import json

import pytest

from tests.support.upstreams import StandIn, gateway

CONFIG = {"image_token_id": 7, "vision_start_token_id": 8}
TOKENS = {"7": {"content": "<|image_pad|>"}, "8": {"content": "<|vision_start|>"}}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """A gateway whose engine, at `.engine`, no test may break."""
    folder = tmp_path_factory.mktemp("calm")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": TOKENS}))
    engine = StandIn(folder, "--root", folder, "--api-key", "theirs")
    flags = ("--api-key", "ours", "--upstream-api-key", "theirs", "--record", folder / "capture")
    flags += ("--allowed-local-media-path", folder, "--limit-mm-per-prompt", '{"image": 4}')
    with gateway(engine, flags=flags) as server:
        server.engine, server.folder = engine, folder
        yield server
