"""How the calls of a busy proxy keep in step, and how long that may hold one up."""

import asyncio
import random
from collections import Counter

import pytest

from proxy.core.offload import Lockstep, work_through
from proxy.core.waves import MOST_SECONDS_BETWEEN_WAVES, TURNS_BETWEEN_WAVES, Waves


@pytest.mark.parametrize(("calls", "order"), [(3, "aaabbbcccddd"), (1, "abcd")])
async def test_calls_that_arrive_together_run_each_stage_together(calls, order):
    stages = []
    lockstep = Lockstep()

    def work():
        stages.append("b")
        yield
        stages.append("c")
        return "d"

    async def call():
        await lockstep.join_if_busy()
        stages.append("a")
        stages.append(await work_through(b"{}", work()))

    await asyncio.gather(*[call() for _ in range(calls)])
    assert "".join(stages) == order


async def test_one_calls_error_in_a_stage_is_its_own():
    def work(divisor):
        yield
        return 6 // divisor

    lockstep = Lockstep()
    results = await asyncio.gather(*[lockstep.run_soon(work(each)) for each in (1, 0, 2)], return_exceptions=True)
    assert [results[0], type(results[1]), results[2]] == [6, ZeroDivisionError, 3]


async def trickle(arrivals, seconds_a_turn=0.0):
    """Calls arrive in these turns of the event loop. Gives the turn in which each went on, and whether in company."""
    turn = 0
    waves = Waves(now=lambda: turn * seconds_a_turn)

    async def call():
        has_company = await waves.next_wave()
        return turn, has_company

    calls = []
    while turn <= max(arrivals) or not all(each.done() for each in calls):
        calls += [asyncio.create_task(call()) for _ in range(arrivals.count(turn))]
        await asyncio.sleep(0)
        turn += 1
    return [each.result() for each in calls]


async def test_calls_that_trickle_in_behind_a_wave_go_on_together():
    went_on = await trickle([0, 0, 3, 8, 9, 20])
    assert list(Counter(went_on).values()) == [2, 4]
    assert all(has_company for _, has_company in went_on)


async def test_a_call_that_came_alone_holds_up_nobody():
    assert await trickle([0, 5, 10]) == [(2, False), (7, False), (12, False)]


@pytest.mark.parametrize(
    ("seconds_a_turn", "most_turns"), [(0, TURNS_BETWEEN_WAVES + 2), (MOST_SECONDS_BETWEEN_WAVES * 1.5, 2)]
)
@pytest.mark.parametrize("seed", range(5))
async def test_no_call_waits_for_more_than_one_wave_or_through_long_turns(seed, seconds_a_turn, most_turns):
    arrivals = sorted(random.Random(seed).choices(range(300), k=100))
    went_on = await trickle(arrivals, seconds_a_turn)
    assert max(turn - arrival for arrival, (turn, _) in zip(arrivals, went_on, strict=True)) <= most_turns


async def test_a_cancelled_call_leaves_its_wave_to_go_on():
    waves = Waves()
    places = [waves.next_wave() for _ in range(3)]
    places.pop(0).cancel()
    assert await asyncio.gather(*places) == [True, True]
