import pytest

from vlserve.gateway.watchdog import MAX_PATIENCE, Flight, Watchdog, patience_for, streams_alike

IMAGE = {"type": "image_url", "image_url": {"url": "data:," + "A" * 1_000_000}}


def watching(*flights):
    watchdog = Watchdog(10)
    for flight in flights:
        watchdog.watch(flight)
    return watchdog


def test_an_idle_engine_never_hangs_and_is_not_probed():
    watchdog = watching()
    assert not watchdog.advance(1000)
    watchdog.watch(Flight())
    assert not watchdog.wants_probe
    assert not watchdog.advance(9)
    assert watchdog.wants_probe
    assert watchdog.advance(2)


def test_a_request_may_wait_for_as_long_as_another_advances():
    running = Flight()
    watchdog = watching(Flight(), running)
    for _ in range(100):
        assert not watchdog.advance(4)
        watchdog.heard(running)
    assert not watchdog.stalled()


def test_a_large_prompt_earns_patience_until_its_first_token():
    large = Flight(patience=3)
    watchdog = watching(large, Flight())
    assert not watchdog.advance(29)
    watchdog.heard(large)
    assert watchdog.advance(11)


def test_a_client_that_leaves_does_not_hide_a_hang():
    flight = Flight()
    watchdog = watching(flight)
    watchdog.advance(3)
    watchdog.forget(flight, abandoned=True)
    assert watchdog.advance(8)
    assert watchdog.abandoned == {flight}
    watchdog.probed(sent_at=5)
    assert not watchdog.advance(100)


@pytest.mark.parametrize(("sent_at", "stalled"), [(6, True), (0, False)])
def test_a_stream_has_stalled_only_if_a_later_probe_overtook_it(sent_at, stalled):
    stream = Flight()
    watchdog = watching(stream, Flight())
    watchdog.advance(1)
    watchdog.heard(stream)
    watchdog.advance(6)
    watchdog.probed(sent_at)
    assert not watchdog.advance(5)
    assert watchdog.stalled() == [stream] * stalled


@pytest.mark.parametrize(
    ("body", "timeouts"),
    [
        ({"messages": [{"role": "user", "content": "x" * 16_000}]}, 1.5),
        ({"messages": [{"role": "user", "content": [IMAGE, IMAGE]}]}, 3),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, MAX_PATIENCE),
        ({"prompt": [[1] * 8000]}, 2),
        ({"prompt": "x" * 10_000_000}, MAX_PATIENCE),
    ],
)
def test_patience_goes_by_the_prompt(body, timeouts):
    assert patience_for(body) == pytest.approx(timeouts)


def test_a_request_for_scores_is_never_turned_into_a_stream():
    assert streams_alike({"prompt": "Hi", "logprobs": False, "tools": []})
    assert not streams_alike({"prompt": "Hi", "logprobs": 0})
