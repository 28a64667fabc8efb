import http.client
import json
import re
import socket

import pytest

from tests.support.chats import CHAT, error_of, plain_image, say, user
from vlserve.protocols.openai.schema import ChatRequest


def test_the_model_is_listed_and_found_under_its_name(server):
    (model,) = server.client.models.list().data
    assert model.max_model_len == 4096
    assert server.client.models.retrieve(model.id) == model


def test_the_probes_answer_get_and_head(server):
    assert server.health().keys() == {"status", "engine_pid", "restarts"}
    for path in ("/health", "/live"):
        assert server.http.get(path).json()["status"] == "ok"
        assert server.http.head(path).status_code == 200


def test_tokenize_gives_each_images_grid_with_no_engine_work(server):
    before = server.metric("vllm:prefix_cache_queries_total")
    messages = user(plain_image((320, 256)), "What is this?")
    counted = server.http.post("/tokenize", json={"messages": messages}).json()
    assert counted["count"] == len(counted["tokens"]) > 80
    (image,) = counted["images"]
    assert (image["width"], image["height"]) == (320, 256)
    assert (image["grid"], image["tokens"]) == ([1, 8, 10], 80)
    assert server.metric("vllm:prefix_cache_queries_total") == before


def test_tokenize_counts_a_prompt_too_long_to_serve(server):
    counted = server.http.post("/tokenize", json={"prompt": "Q" * 5000}).json()
    assert (counted["count"], counted["max_model_len"]) == (5000, 4096)


def test_tokenize_sizes_a_video_as_the_request_itself_would(server):
    frames = [plain_image((640, 480))["image_url"]["url"]] * 32
    body = {"messages": user({"type": "video", "video": frames}), "max_tokens": 1}
    used = server.http.post(CHAT, json=body).json()["usage"]["prompt_tokens"]
    assert server.http.post("/tokenize", json=body).json()["count"] == used


@pytest.mark.parametrize("pieces", [1, 3])
def test_an_offer_to_switch_to_http2_is_declined_and_the_body_kept(server, pieces):
    body = json.dumps({"messages": say("Kept.")}).encode()
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEA"}
    head = f"POST {CHAT} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(body)}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in offer.items()) + "\r\n"
    parts = [head.encode() + body] if pieces == 1 else [head.encode(), body[:9], body[9:]]
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 60) as connection:
        for _ in range(2):
            for part in parts:
                connection.sendall(part)
                server.health()  # so that the parts arrive apart
            reply = http.client.HTTPResponse(connection)
            reply.begin()
            assert json.load(reply)["choices"][0]["message"]["content"] == "Kept."


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/v1/chat/completions"])
def test_a_wrong_base_url_is_pointed_out(server, path):
    assert "base URL must end in /v1" in error_of(server.http.post(path), 404)["message"]


def test_the_routers_own_errors_have_openais_shape(server):
    assert error_of(server.http.get("/v1/nothing"), 404)["code"] == "not_found"
    assert error_of(server.http.get(CHAT), 405)["code"] == "method_not_allowed"
    assert error_of(server.http.get("/v1/batches?limit=x"), 400)["param"] == "limit"


def test_the_openapi_document_has_the_real_request_schemas(server):
    response = server.http.get("/openapi.json")
    document = response.json()
    body = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    schemas = document["components"]["schemas"]
    fields = schemas[body["$ref"].rpartition("/")[2]]["properties"]
    assert set(fields) == set(ChatRequest.__struct_fields__)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) <= set(schemas)
    assert {"/v1/batches", "/v1/files", "/health", "/tokenize"} <= set(document["paths"])


def test_the_docs_page_loads_nothing(server):
    page = server.http.get("/docs")
    assert "messages[].content[].image_url.detail" in page.text
    assert not re.search(r"<script|<link|src=|//\w", page.text)


@pytest.mark.parametrize(
    ("sent", "returned"),
    [(b"trace-1.a", "trace-1.a"), (b"../a b\t\xe9%0A", ".._a_b___0A"), (b"x" * 999, "x" * 128)],
)
def test_a_clients_request_id_comes_back_made_harmless_and_is_logged(server, sent, returned):
    body = {"messages": say("Secret words."), "stream": True}
    response = server.http.post(CHAT, json=body, headers={b"x-request-id": sent})
    assert response.headers["x-request-id"] == returned
    assert f" {returned}: 200" in server.log()
    assert "Secret words" not in server.log()


def test_requests_that_share_an_id_stay_apart(server):
    def open_stream(text):
        body = {"messages": user(f"[[slow:0.01]][[say:{text}]]"), "stream": True}
        return server.http.stream("POST", CHAT, json=body, headers={"x-request-id": "same"})

    with open_stream("A" * 30) as staying:
        with open_stream("B" * 500):
            pass
        assert staying.read().count(b'"content":"A"') == 30
