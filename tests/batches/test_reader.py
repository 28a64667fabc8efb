import gzip
import json
import tracemalloc

import pytest

from tests.support.batches import CHAT, jsonl, line
from vlserve.batches.reader import MAX_PROBLEMS, read_lines, survey

LINES = [
    line("页-1", "你好 🙂"),
    line(" עברית ", "a\u2028b\x85c\r\nd"),
    line("e\u0301", "\ufeffé\xa0"),
]
TEXT = jsonl(LINES).decode()
LIMIT = 1 << 20

SAVED = {
    "clean": TEXT.encode(),
    "escaped": "\n".join(map(json.dumps, LINES)).encode(),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "PowerShell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "UTF-16 unmarked": TEXT.encode("utf-16-le"),
    "UTF-32": TEXT.encode("utf-32"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + TEXT.replace("\n", "  \n\t\n  ")).encode(),
    "no final newline": TEXT.rstrip("\n").encode(),
    "joined files": b"".join(jsonl([item]).decode().encode("utf-8-sig") for item in LINES),
    "Ctrl-Z": TEXT.encode() + b"\x1a",
}


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "in.jsonl").write_bytes(data)
        return tmp_path / "in.jsonl"

    return save


def faults(found):
    return [(problem.code, problem.line) for problem in found.problems]


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(saved, form):
    path = saved(SAVED[form])
    found = survey(path, LIMIT, CHAT)
    assert (found.total, found.problems) == (3, [])
    read = [(item.custom_id, json.loads(item.body.decode())) for item in read_lines(path, LIMIT)]
    assert read == [(item["custom_id"], item["body"]) for item in LINES]


@pytest.mark.parametrize(
    ("data", "code", "cause"),
    [
        (json.dumps(LINES).encode(), "not_json_lines", "array"),
        (json.dumps(LINES, indent=2).encode("utf-16"), "not_json_lines", "array"),
        (json.dumps(LINES[0], indent=2).encode(), "not_json_lines", "pretty-printed"),
        (gzip.compress(TEXT.encode()), "not_json_lines", "gzip"),
        (jsonl([line("café")]).decode().encode("cp1252"), "invalid_encoding", "UTF-8"),
        (jsonl([line("a")]).decode().encode("utf-16")[:-1], "invalid_encoding", "cut short"),
        (b"\n \r\n", "empty_file", "no requests"),
        (b"", "empty_file", "no requests"),
        (b'{"body": ' + b"[" * 100_000 + b"}", "invalid_json_line", "nested"),
        (b'{"custom_id": "' + b"x" * LIMIT + b'"}', "line_too_long", "longer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_refused_once_with_its_cause(saved, data, code, cause):
    (problem,) = survey(saved(data), LIMIT, CHAT).problems
    assert problem.code == code
    assert cause in problem.message


def test_offending_lines_are_numbered_as_in_an_editor(saved):
    data = b"\r\n".join(
        [
            json.dumps(line("a")).encode(),
            b"",
            b"{'custom_id': 'b'}",
            json.dumps(line("a")).encode(),
            b'{"body": {}}',
            json.dumps(line("c") | {"url": "/v1/completions"}).encode(),
            b'{"custom_id": 7}',
            b'{"custom_id": "\\ud800"}',
            b"42",
        ]
    )
    found = survey(saved(data), LIMIT, CHAT)
    assert faults(found) == [
        ("invalid_json_line", 3),
        ("duplicate_custom_id", 4),
        ("missing_custom_id", 5),
        ("mismatched_url", 6),
        ("invalid_custom_id", 7),
        ("invalid_custom_id", 8),
        ("invalid_json_line", 9),
    ]
    assert "line 1" in found.problems[1].message


def test_a_body_that_only_python_can_read_does_not_fail_the_file(saved):
    lines = [line("a", temperature=float("nan")), line("b", "\ud83d")]
    found = survey(saved("\n".join(map(json.dumps, lines)).encode()), LIMIT, CHAT)
    assert (found.total, found.problems) == (2, [])


def test_a_body_is_kept_as_written_since_stored_results_are_known_by_it(saved):
    body = '{ "n" : 1.0e0,"body": "\\u00e9é}" }'
    text = f'{{"x": {{"body": 1}}, "b\\u006fdy" :\t{body} , "custom_id": "body"}}'
    text += '\n{"custom_id": "a"}'
    assert [item.body for item in read_lines(saved(text.encode()), LIMIT)] == [body.encode(), b""]


def test_the_first_line_names_the_endpoint_when_none_is_given(saved):
    other = line("a") | {"url": "/v1/completions"}
    found = survey(saved(jsonl([other, line("b")])), LIMIT)
    assert (found.endpoint, faults(found)) == ("/v1/completions", [("mismatched_url", 2)])
    unknown = survey(saved(jsonl([other | {"url": "/v1/embeddings"}])), LIMIT)
    assert faults(unknown) == [("invalid_url", 1)]


def test_lines_and_complaints_are_bounded(saved):
    assert survey(saved(TEXT.encode()), LIMIT, CHAT, max_lines=3).problems == []
    assert faults(survey(saved(TEXT.encode()), LIMIT, CHAT, 2)) == [("too_many_requests", 3)]
    assert len(survey(saved(b"x\n" * 1000), LIMIT, CHAT).problems) == MAX_PROBLEMS


def test_a_line_of_very_many_values_takes_memory_by_its_size_alone(saved):
    body = b'{"x": [' + b"[]," * 1_000_000 + b"[]]}"
    path = saved(b'{"custom_id": "a", "body": %s}\n{"body": %s}\n[%s' % (body, body, body))
    tracemalloc.start()
    try:
        found = survey(path, 8 * LIMIT)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(body)
    finally:
        tracemalloc.stop()
    assert [problem.code for problem in found.problems] == ["missing_custom_id", "not_json_lines"]
    assert next(read_lines(path, 8 * LIMIT)).body == body
