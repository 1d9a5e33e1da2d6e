"""The loop guard over made-up runs, as `replay` plays them."""

import asyncio
import json
import sys

import pytest

from proxy.apis.chat import CHAT
from proxy.guards.runaway import repeats_itself
from proxy.policy.load import parse_policy
from proxy.replay.player import Player, replayable
from proxy.replay.recordings import Exchange, Recording, recording_of
from tests.support.histories import messages, native, play, useful
from tests.support.provider import Say, call
from tests.support.proxies import NOON, user

WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron", "inlet", "jetty", "knoll", "larch"] * 9


def verdict(steps, policy=""):
    settings = replayable(parse_policy(f"conversation: {{max_usd: null}}\n{policy}".encode()))
    history = steps if isinstance(steps[0], dict) else messages(steps)
    return asyncio.run(Player(settings, NOON).play(recording_of({"messages": history}, 1)))


@pytest.mark.parametrize("before", [0, 5, 40])
@pytest.mark.parametrize("period", range(1, 11))
def test_a_cycle_is_nudged_and_stopped_within_its_bound(period, before):
    cycle = [(f"tool_{at}", {"n": at}, f"the {WORDS[at]} report is unchanged") for at in range(period)]
    result = verdict(useful(before) + cycle * 20)
    assert result.code == "loop_detected"
    assert result.nudges >= 1
    assert result.stopped_at - before <= max(8, 3 * period)


def test_a_cycle_with_a_repeated_member():
    cycle = [(name, {}, f"the {name} is unchanged") for name in "abac"]
    assert verdict(useful(30) + cycle * 10).stopped_at <= 30 + 12


LOOPS = {
    "empty lists": lambda n: ("search", {"q": WORDS[n]}, {"results": [], "took": n, "request_id": f"r{n}"}),
    "same result": lambda n: (
        "search",
        {"q": f"capital of atlantis {WORDS[n]}"},
        "Atlantis is a fictional island in Plato's works.",
    ),
    "nothing found": lambda n: ("search", {"q": f"{WORDS[n]} {n}"}, "No results."),
    "same error": lambda n: ("open", {"path": f"/data/{WORDS[n]}.txt"}, f"FileNotFoundError: /data/{WORDS[n]}.txt"),
    "same thought": lambda n: (
        WORDS[n],
        {},
        "The page shows a login form.",
        f"I need to find the price of the ticket on this page, so let me try once more to look{' now' * (n % 2)}.",
    ),
    "growing flags": lambda n: (
        "sh",
        {"cmd": "tr -d " + " ".join(f"-{flag}" for flag in "abcefghijklmnopqrstu"[:n])},
        "",
    ),
    "key order": lambda n: (
        "get",
        ['{"a":1,"b":2}', '{ "b": 2,\n "a": 1 }'][n % 2],
        ['{"x":1,"y":[2]}', '{"y": [2], "x": 1}'][n % 2],
    ),
    "timestamps": lambda n: ("status", {}, f"pending as of 2026-12-25T10:{n:02d}:07.{n}Z"),
    "clock times": lambda n: ("status", {}, f"[10:04:{n:02d}] pending"),
    "epoch times": lambda n: ("status", {}, {"state": "pending", "at": 1798200000 + n}),
    "durations": lambda n: ("test", {}, f"3 passed, 1 skipped in {n}.{n}2s ({n * 13} ms)"),
    "request ids": lambda n: ("get", {}, {"state": "pending", "request_id": f"{n * 7919:x}-{WORDS[n]}"}),
    "chinese": lambda n: ("搜索", {"词": f"北京今天的天气{'晴雨雪风云雾霜雷冰露'[n % 10]}{n}"}, "未找到相关结果。"),
    "japanese": lambda n: ("検索", {"語": f"東京の天気{n}"}, f"「東京の天気{n}」は見つかりませんでした。"),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_loops(kind):
    result = verdict([LOOPS[kind](n) for n in range(20)])
    assert result.code == "loop_detected"
    assert result.stopped_at <= 8


HEALTHY = {
    "times as answers": lambda n: ("stat", {"file": f"{n}.txt"}, f"2026-12-25 10:{n:02d}:00, size 4096 bytes"),
    "durations as answers": lambda n: ("track", {"id": n}, {"duration": 200 + n, "format": "mp3", "explicit": False}),
    "clean checks": lambda n: ("mypy", {"file": f"{n}.py"}, "Success: no issues found in 1 source file"),
    "success with a no": lambda n: ("add", {"id": n}, f"Created user {n} successfully. No email was sent."),
    "paging": lambda n: ("next_page", {}, f"rows {n * 50} to {n * 50 + 49}"),
    "polling": lambda n: ("status", {"job": 42}, {"state": "running", "percent": n}),
    "batch of ok": lambda n: ("archive", {"id": n}, "ok"),
    "batch of json": lambda n: ("send", {"to": f"{WORDS[n]}{n}@example.com"}, {"status": "success", "error": None}),
    "batch of sentences": lambda n: (
        "save",
        {"row": n},
        "The record was saved to the database.",
        "I will save the next one.",
    ),
    "batch of silence": lambda n: ("sh", {"cmd": f"mv a{n}.txt b{n}.txt"}, ""),
    "batch in chinese": lambda n: ("发送", {"编号": n}, "邮件已成功发送给收件人"),
    "batch of counts": lambda n: ("sql", {"q": f"UPDATE t SET a = 1 WHERE id = {n}"}, "1 row affected"),
    "tests after edits": lambda n: (
        ("test", {}, "FAILED test_parse: AssertionError") if n % 2 else ("edit", {"new": f"x = {n}"}, "File updated.")
    ),
    "a walk through time": lambda n: ("logs", {"from": f"2026-12-25T{n % 24:02d}:{n:02d}:00"}, f"{n * 3} lines"),
    "a moving piece": lambda n: ("right", {}, "." * n + "@" + "." * (60 - n)),
    "a look back now and then": lambda n: ("ls", {}, "a.py b.py") if n % 3 == 0 else ("read", {"n": n}, f"line {n}"),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_not_loops(kind):
    result = verdict([HEALTHY[kind](n) for n in range(60)])
    assert (result.code, result.nudges) == (None, 0)


def test_parallel_and_custom_calls_in_any_order():
    calls = [
        {"id": "a", "function": {"name": "f", "arguments": "{}"}},
        {"id": "b", "type": "custom", "custom": {"name": "sh", "input": "ls"}},
    ]
    history = [user("Go.")]
    for n in range(20):
        history += native([], {"role": "assistant", "tool_calls": calls[:: 1 if n % 2 else -1]}, "the same as before")
    assert verdict(history).stopped_at <= 8


def test_empty_replies():
    result = verdict([user("Go.")] + [{"role": "assistant", "content": ""}, user("Please reply.")] * 20)
    assert (result.why, result.stopped_at <= 8) == ("empty", True)


def test_an_agent_that_recovers_is_left_alone():
    stuck = [("status", {}, "pending")] * 4
    result = verdict(stuck + useful(5) + [("other", {}, "the same")] * 4 + useful(20)[5:])
    assert (result.code, result.nudges > 0) == (None, True)


def test_exempt_tools_sensitivity_and_the_switch():
    polling = [("job_status", {}, "pending")] * 40
    assert verdict(polling, "loops: {exempt_tools: ['job_*']}").code is None
    assert verdict(polling, "loops: {enabled: false}").code is None
    high, normal, low = (
        verdict(polling, f"loops: {{sensitivity: {level}}}").stopped_at for level in ("high", "normal", "low")
    )
    assert high < normal < low


async def test_waiting_is_not_looping(start, provider, clock):
    proxy = await start()
    provider.brain = call("status", job="42")

    def slow_tool(step):
        clock.time += 10
        return "pending"

    assert {answer.status for answer in await play(proxy, native, slow_tool, 30)} == {200}


async def test_the_nudge_goes_inside_the_last_result_and_can_change_model_and_temperature(start, provider):
    proxy = await start(
        "loops: {temperature: 0.9, model: small, notes: {repeat: 'Stop calling {action}.', advice: ''}}"
    )
    provider.brain = call("status", job="42")
    await play(proxy, native, lambda step: "pending", 20, temperature=0)
    before, nudged = provider.seen[-2].body, provider.seen[-1].body
    assert (before["model"], before["temperature"], nudged["model"], nudged["temperature"]) == ("big", 0, "small", 0.9)
    assert nudged["messages"][: len(before["messages"])] == before["messages"]
    assert nudged["messages"][-1]["role"] == "tool"
    assert nudged["messages"][-1]["content"].endswith('Stop calling `status {"job": "42"}`.]')


async def test_equal_requests_after_empty_replies_are_a_loop(start, provider):
    proxy = await start()
    provider.brain = Say("")
    assert "loop_detected" in [(await proxy.chat()).code for _ in range(8)]


@pytest.mark.parametrize(("policy", "code"), [("", None), ("loops: {on_same_opening: stop}", "loop_detected")])
async def test_the_same_opening_20_times_a_minute(start, clock, policy, code):
    proxy = await start(policy)
    answers = [await proxy.chat() for _ in range(20)]
    assert (answers[18].actions, answers[19].actions, answers[19].code) == ([""], ["warned"], code)
    assert (await proxy.chat(key="sk-other")).actions == [""]


async def test_a_runaway_reply_is_cut_while_it_streams(start, provider):
    proxy = await start()
    provider.brain = Say("I should check the file again. " * 5000, tokens=400, pause=0.001)
    answer = await proxy.chat(stream=True)
    assert json.loads(answer.raw.split(b"data: ")[-1])["error"]["code"] == "loop_detected"
    assert len(answer.raw) < 15_000


def test_long_regular_text_is_no_runaway():
    assert not repeats_itself("".join(f"| {row} | 0 | 0 | none |\n" for row in range(2000)))
    assert not repeats_itself("A table follows.\n" * 3 + "".join(map(str, range(2000))) + "-" * 300)
    assert repeats_itself("Intro. " + "".join(map(str, range(400))) * 20)


def work_to_judge(history):
    """Lines of Python run for the last step of a run, once the step before it has been answered."""
    player, lines = Player(replayable(parse_policy(b"conversation: {max_usd: null}")), NOON), 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    def captured(turns):
        reply = {"text": "ok", "usage": {"input": 1, "output": 1}}
        request = {"model": "m", "messages": turns, "max_tokens": 1}
        call = {"conversation": "c", "api": "chat", "arrived_at": NOON, "ended_at": NOON}
        return recording_of({"capture": 1, "request": request, "reply": reply} | call, 1)

    async def play():
        await player.play(captured(history[:-2]))
        last = captured(history)
        (exchange,) = last.exchanges
        raw = exchange.request.body.raw
        sys.settrace(count)
        try:
            await player.play(Recording("c", iter([Exchange(CHAT.parse(raw), exchange.reply)]), payer=""))
        finally:
            sys.settrace(None)

    asyncio.run(play())
    assert player.captured["c"].code is None
    return lines


def test_a_step_takes_no_more_work_for_the_history_already_seen():
    assert work_to_judge(messages(useful(2000))) <= 1.1 * work_to_judge(messages(useful(20)))


def test_a_frameworks_own_warning_hides_no_loop():
    steps = [("status", {}, "pending" + "\n\nYou keep calling this tool." * (n == 3)) for n in range(20)]
    assert verdict(steps).stopped_at == verdict([steps[0]] * 20).stopped_at


@pytest.mark.parametrize("said", ["no", "Write the next chapter please"])
def test_a_person_who_repeats_a_request_gets_new_replies_and_no_stop(said):
    history = [user("Tell a story.")]
    for n in range(30):
        history += [{"role": "assistant", "content": f"The {WORDS[n]} met {n} {WORDS[n + 5]}s."}, user(said)]
    assert verdict(history).code is None


def test_a_step_after_empty_replies():
    empties = [{"role": "assistant", "content": ""}, user("Please reply.")] * 2
    assert verdict([user("Go."), *empties, *messages(useful(3))[1:]]).code is None
