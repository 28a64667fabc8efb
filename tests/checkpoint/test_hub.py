"""The real hub client, in its own process, against a small hub on the loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.checkpoints import tiny
from vlserve.checkpoint.registry import FAMILIES

COMMIT = "c" * 40
SHARD = "model.safetensors-00001-of-00001.safetensors"
UNWANTED = ["modeling.py", "pytorch_model.bin", "onnx/config.json", "consolidated.safetensors"]
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
CLIENT = """
import sys
from vlserve.checkpoint import load_checkpoint
from vlserve.errors import UsageError
for name in sys.argv[1:]:
    try:
        print(load_checkpoint(*name.split("@")).revision)
    except UsageError as error:
        print(error)
assert not {"torch", "transformers"} & set(sys.modules)
"""


def repositories():
    files = {path.name: path.read_bytes() for path in tiny("llama").iterdir()}
    weights = files.pop("model.safetensors")
    files |= {name: name.encode() for name in [*UNWANTED, TOOL_TEMPLATE]}
    index = json.dumps({"weight_map": {"lm_head.weight": SHARD}}).encode()
    good = files | {SHARD: weights, "model.safetensors.index.json": index}
    gemv = {"quant_method": "awq", "version": "gemv"}
    awq = json.loads(files["config.json"]) | {"quantization_config": gemv}
    configs = {
        "awq": awq,
        "other": {"model_type": "internvl_chat", "architectures": ["InternVLChatModel"]},
        "yarn": json.loads(files["config.json"]) | {"rope_scaling": {"type": "yarn", "factor": 4}},
    }
    changed = {name: good | {"config.json": json.dumps(x).encode()} for name, x in configs.items()}
    return {"good": good, "pickled": files, "gguf": {"model.gguf": b"GGUF"}, **changed}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, _, name, action, revision, *rest = path.split("/")
        files, file = self.server.repositories.get(name), "/".join(rest)
        if files is None:
            return self.answer(b"", "RepoNotFound")
        if revision not in ("main", COMMIT):
            return self.answer(b"", "RevisionNotFound")
        if action == "resolve":
            self.server.asked.add(f"{name}/{file}")
            return self.answer(files.get(file, b""), None if file in files else "EntryNotFound")
        tree = [
            {"type": "file", "path": key, "rfilename": key, "size": len(data), "oid": digest(data)}
            for key, data in files.items()
        ]
        info = {"id": f"owner/{name}", "sha": COMMIT, "siblings": tree}
        return self.answer(json.dumps(tree if action == "tree" else info).encode())

    do_HEAD = do_GET

    def answer(self, body, error=None):
        self.send_response(404 if error else 200)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.asked = repositories(), set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(hub, home, *names, **variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
    done = subprocess.run(
        [sys.executable, "-c", CLIENT, *names],
        env=environment | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"} | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_only_what_is_needed_is_downloaded_and_then_it_works_offline(hub, tmp_path):
    assert load(hub, tmp_path, "owner/good") == [COMMIT]
    assert hub.asked == {
        f"good/{name}" for name in hub.repositories["good"] if name not in UNWANTED
    }
    names = ["owner/good", "owner/absent", "owner/good@v9"]
    cached, absent, revision = load(hub, tmp_path, *names, HF_HUB_OFFLINE="1")
    assert "its revision v9 is not cached" in revision
    assert cached == COMMIT
    assert absent.endswith("it is not cached, and the hub cannot be reached")
    hub.shutdown()
    hub.server_close()
    assert load(hub, tmp_path, "owner/good") == [COMMIT]


def test_refusals_are_one_line_each_and_download_no_weights(hub, tmp_path):
    unsupported = {
        "owner/other": f"is not supported; supported: {', '.join(FAMILIES.values())}",
        "owner/yarn": "yarn rope scaling is not supported",
        "owner/gguf": "GGUF is not read",
        "owner/awq": "quantised as awq in 4 bits, version gemv",
        "owner/pickled": "safetensors files only",
    }
    causes = unsupported | {
        "owner/typo": "no folder or hub model has that name",
        "owner/good@v9": "no revision v9",
        "not a name": "neither a folder nor a hub id",
    }
    for line, (name, cause) in zip(load(hub, tmp_path, *causes), causes.items(), strict=True):
        assert cause in line
        assert ("`vlserve gateway" in line) == (name in unsupported)
    assert not [
        name for name in hub.asked if name.endswith((".safetensors", ".bin", ".py", ".gguf"))
    ]
