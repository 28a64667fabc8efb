"""What vLLM's dashboards and llm-d's scraper read."""

import httpx

from tests.support.chats import CHAT, say
from tests.support.checkpoints import tiny
from tests.support.server import FAKE, Server


def test_a_scraper_with_no_key_finds_vllms_names_and_labels():
    flags = "--api-key", "key", "--public-metrics", "--block-size", 32
    with Server(tiny("llama"), *flags, runner=FAKE) as server:
        usage = server.http.post(CHAT, json={"messages": say("Hello."), "n": 2}).json()["usage"]
        server.http.post(CHAT, json={})
        server.http.get("/v1/files/file-1")
        with httpx.Client(base_url=server.url, trust_env=False) as keyless:
            assert keyless.get("/v1/models").status_code == 401
            server.http = keyless

            def vllm(name, **labels):
                return server.metric(f"vllm:{name}", engine="0", **labels)

            assert vllm("cache_config_info", block_size="32") == 1
            assert vllm("request_prompt_tokens_sum") == 2 * usage["prompt_tokens"]
            assert vllm("request_generation_tokens_sum") == usage["completion_tokens"]
            assert vllm("request_time_per_output_token_seconds_count") == 2
            assert vllm("prompt_tokens_by_source_total") == usage["prompt_tokens"]
            assert vllm("iteration_tokens_total_sum") > usage["prompt_tokens"]
            replies = {
                (CHAT, "2xx"),
                (CHAT, "4xx"),
                ("/v1/files/{file_id}", "4xx"),
                ("none", "4xx"),
            }
            for handler, status in replies:
                assert server.metric("http_requests_total", handler=handler, status=status) == 1
            assert server.metric("http_requests_total") == len(replies)
