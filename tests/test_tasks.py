import asyncio

import pytest

from vlserve.tasks import AT_ONCE, each


async def test_results_keep_their_order_and_only_a_few_are_in_progress():
    running, counts = set(), []

    async def double(number):
        running.add(number)
        counts.append(len(running))
        await asyncio.sleep(0.001 * (number % 3))
        running.remove(number)
        return 2 * number

    assert await each(double, range(30)) == list(range(0, 60, 2))
    assert max(counts) == AT_ONCE
    assert await each(double, []) == []


async def test_the_first_error_is_raised_once_the_other_work_has_ended():
    ended = []

    async def work(number):
        try:
            await asyncio.sleep(0 if number == 1 else 60)
            raise KeyError(number)
        finally:
            await asyncio.sleep(0)
            ended.append(number)

    with pytest.raises(KeyError, match="1"):
        await each(work, range(3))
    assert sorted(ended) == [0, 1, 2]
