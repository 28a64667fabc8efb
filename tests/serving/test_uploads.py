"""A `file_id` stands for the uploaded file, in every protocol."""

import re

import pytest

from replay.bench import pdf
from tests.support.batches import content, jsonl, parse
from tests.support.chats import CHAT
from tests.support.checkpoints import tiny
from tests.support.media import file_part, turn
from tests.support.server import FAKE, ROOT, Server, wait_for

PDF = pdf.write([pdf.text(9, 50, f"Page {n}") for n in (1, 2)], page="/MediaBox [0 0 99 99]")


@pytest.fixture(scope="module")
def server():
    with Server(tiny("qwen2_vl"), "--max-request-bytes", 20_000, runner=FAKE) as server:
        yield server


def upload(server, data, purpose="user_data"):
    return server.client.files.create(file=("a.pdf", data), purpose=purpose).id


def chat(*parts):
    return {"model": "m", "messages": [turn("user", *parts)], "max_tokens": 16, "temperature": 0}


def said(server, *parts):
    return server.client.chat.completions.create(**chat(*parts)).choices[0].message.content


def test_an_id_gives_the_answer_of_the_files_data(server):
    file_id, expected = upload(server, PDF), said(server, file_part(PDF))
    named = file_part(None, file_id=file_id)
    assert said(server, named) == expected
    assert said(server, {"type": "input_file", "file_id": file_id}) == expected
    alone = chat() | {"messages": [{"role": "user", "content": named}]}
    assert server.client.chat.completions.create(**alone).choices[0].message.content == expected
    second = said(server, file_part(None, file_id=file_id, pages="2"))
    assert second == said(server, file_part(PDF, pages="2")) != expected

    items = [{"role": "user", "content": [{"type": "input_file", "file_id": file_id}]}]
    options = {"model": "m", "temperature": 0}
    response = server.client.responses.create(input=items, max_output_tokens=16, **options)
    assert response.output_text == expected
    document = {"type": "document", "source": {"type": "file", "file_id": file_id}}
    assert server.http.post("/v1/messages", json=chat(document)).json()["content"] == [
        {"type": "text", "text": expected}
    ]

    lines = upload(server, jsonl([{"custom_id": "a", "body": chat(named)}]), "batch")
    batches = server.client.batches
    batch = batches.create(input_file_id=lines, endpoint=CHAT, completion_window="24h")
    output = wait_for(lambda: batches.retrieve(batch.id).output_file_id)
    assert list(map(content, parse(server.client.files.content(output).read()))) == [expected]


def test_the_example_in_the_docs_runs(server, tmp_path, monkeypatch, capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/documents.md").read_text(), re.S)[1]
    (tmp_path / "report.pdf").write_bytes(PDF)
    monkeypatch.chdir(tmp_path)
    exec(code.replace("http://127.0.0.1:8000", server.url).replace("total?", "[[say:42]]"), {})
    assert capsys.readouterr().out == "42\n"


def test_a_file_that_is_gone_too_large_or_no_document_is_refused(server):
    gone, large = upload(server, PDF), upload(server, PDF + bytes(12_000))
    server.client.files.delete(gone)
    for ids, status, cause in [
        ([gone], 400, gone),
        ([large, large], 413, "limit of 20,000 bytes"),
        ([upload(server, b"notes")], 400, "not an image"),
    ]:
        reply = server.http.post(CHAT, json=chat(*(file_part(None, file_id=i) for i in ids)))
        error = reply.json()["error"]
        assert reply.status_code == status and cause in error["message"]
        assert error["param"].startswith(f"messages[0].content[{len(ids) - 1}].file")
