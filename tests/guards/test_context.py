import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.apis.chat import CHAT
from proxy.apis.messages import MESSAGES
from proxy.apis.responses import RESPONSES
from proxy.core.errors import Refusal
from proxy.guards.context import estimated_tokens, trim
from proxy.guards.verdict import Room
from tests.support.histories import native, play
from tests.support.provider import Say, call, error, hang
from tests.support.proxies import user

TEXT = st.builds(lambda word, times: word * times, st.text(min_size=1, max_size=6), st.sampled_from([1, 30, 400]))
# A step: what the model said, the results of its calls, and perhaps a person's turn.
STEPS = st.lists(st.tuples(TEXT, st.lists(TEXT, max_size=3), st.none() | TEXT), max_size=14)


def chat(steps):
    history = [{"role": "system", "content": "SYSTEM"}, user("TASK")]
    for n, (said, results, spoken) in enumerate(steps):
        calls = [{"id": f"c{n}_{i}", "function": {"name": "f", "arguments": "{}"}} for i in range(len(results))]
        history.append({"role": "assistant", "content": said, "tool_calls": calls})
        history += [{"role": "tool", "tool_call_id": f"c{n}_{i}", "content": text} for i, text in enumerate(results)]
        history += [user(spoken or "Observation: " + said)] * (bool(spoken) or not results)
    return CHAT.request({"model": "m", "messages": history})


def responses(steps):
    history = [user("TASK")]
    for n, (said, results, spoken) in enumerate(steps):
        history += [{"type": "reasoning", "encrypted_content": "x"}, {"role": "assistant", "content": said}]
        history += [{"type": "function_call", "call_id": f"c{n}_{i}", "name": "f"} for i in range(len(results))]
        history += [
            {"type": "function_call_output", "call_id": f"c{n}_{i}", "output": text} for i, text in enumerate(results)
        ]
        history += [user(spoken or "Go on.")] * (bool(spoken) or not results)
    return RESPONSES.request({"model": "m", "instructions": "SYSTEM", "input": history})


def messages(steps):
    history = [user("TASK")]
    for n, (said, results, spoken) in enumerate(steps):
        calls = [{"type": "tool_use", "id": f"c{n}_{i}", "name": "f", "input": {}} for i in range(len(results))]
        blocks = [
            {"type": "tool_result", "tool_use_id": f"c{n}_{i}", "content": text} for i, text in enumerate(results)
        ]
        blocks += [{"type": "text", "text": spoken or "Go on."}] * (bool(spoken) or not results)
        history += [{"role": "assistant", "content": [{"type": "text", "text": said}, *calls]}, user(blocks)]
    return MESSAGES.request({"model": "m", "system": "SYSTEM", "messages": history, "max_tokens": 9})


@pytest.mark.parametrize("build", [chat, responses, messages])
@settings(max_examples=150)
@given(STEPS, st.none() | st.integers(20, 6000), st.none() | st.integers(2, 30), st.integers(1, 3))
def test_trimming_gives_a_valid_conversation_within_the_limit_or_a_refusal(build, steps, tokens, count, keep):
    request = build(steps)
    untouched = json.dumps(request.history.values())
    try:
        trimmed = trim(request, Room(tokens, count, keep, "context.max_input_tokens"))
    except Refusal as refusal:
        least = build(steps[-keep:])
        assert refusal.code == "context_too_large"
        assert (tokens and estimated_tokens(least) + 45 > tokens) or (count and len(least.history.items) > count)
        return
    result = trimmed.request if trimmed else request
    assert json.dumps(request.history.values()) == untouched
    assert estimated_tokens(result) <= (tokens or 10**9)
    assert len(result.history.items) <= (count or 10**9)
    assert (result.turns[0].text, result.turns[1].text[:4]) == ("SYSTEM", "TASK")
    waiting = []
    for turn in result.turns:
        if turn.role == "tool":
            waiting.remove(turn.call_id)
        else:
            assert not waiting
            waiting = [made.id for made in turn.calls]
    assert not waiting
    latest = [turn.text for turn in build(steps[-keep:]).turns[2:]]
    assert [turn.text for turn in result.turns[len(result.turns) - len(latest) :]] == latest


def test_results_are_shortened_before_steps_are_dropped():
    request = chat([("Looking.", ["x" * 3000], None)] * 6)
    result = trim(request, Room(4000, None, 2, "")).request
    assert len(result.turns) == len(request.turns)
    assert len(result.turns[3].text) < 500


def test_most_steps_keep_the_whole_prefix_of_the_step_before():
    steps = [(f"Step {n}.", [f"result {n} " * 25], None) for n in range(200)]
    sent = [trim(chat(steps[:n]), Room(8000, None, 2, "")).request.history.values() for n in range(100, 200)]
    assert sum(later[: len(earlier)] == earlier for earlier, later in pairwise(sent)) >= 88
    assert "earlier steps were removed" in sent[-1][1]["content"]


def long_history():
    return chat([(f"Step {n}.", [f"result {n} " * 30], None) for n in range(40)]).history.values()


async def test_an_overflow_is_trimmed_and_tried_once_more(start, provider):
    overflow = error(400, "This model's maximum context length is 2000 tokens.", "context_length_exceeded")
    proxy = await start("context: {on_overflow: trim}")
    provider.script += [overflow]
    assert "trimmed" in (await proxy.chat(long_history())).actions
    assert len(provider.seen[1].raw) < 2000 * 4 < len(provider.seen[0].raw)
    provider.brain = overflow
    assert (await proxy.chat(long_history())).json["error"]["code"] == "context_length_exceeded"
    assert len(provider.seen) == 4


async def test_a_small_fallback_is_skipped_unless_requests_are_fitted_to_it(start, provider):
    models = "models: {big: {fallbacks: [small]}, small: {context_window: 3000}}"
    provider.brain = lambda seen: error(500)(seen) if seen.body["model"] == "big" else Say()
    assert (await (await start(models)).chat(long_history())).status == 500
    fitted = await (await start(f"{{{models}, context: {{fit_window: true}}}}")).chat(long_history())
    assert {"fallback", "trimmed"} <= set(fitted.actions)
    assert len(provider.seen[-1].raw) < 3000 * 3


async def test_a_model_writes_the_digest_once_at_the_conversations_cost(start, provider):
    proxy = await start("context: {max_messages: 30, digest_model: small}")
    provider.brain = lambda seen: Say("THE GIST" if seen.body["model"] == "small" else "ok")
    answers = [await proxy.chat(long_history(), id="one") for _ in range(2)]
    assert [seen.body["model"] for seen in provider.seen] == ["small", "big", "big"]
    assert "THE GIST" in provider.seen[2].text
    assert round(float(answers[1].headers["x-loopfuse-spent-usd"]) * 1e9) == provider.bill


ROUTES = """
retries: {attempts: 1}
routes:
  - {keywords: [prove, 证明], model: big, timeouts: {attempt: 0.1s}}
  - {images: true, model: seeing}
  - {min_input_tokens: 1000, model: long}
  - {tools: true, model: handy}
  - {model: small}
"""


async def test_routes_choose_in_order(start, provider):
    proxy = await start(ROUTES)
    picture = [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]
    for history in ("Prove it.", "请证明它", "Improve it.", picture, "word " * 1000):
        await proxy.chat(history, model="auto")
    await proxy.chat(model="auto", tools=[{"type": "function", "function": {"name": "f"}}])
    assert [seen.body["model"] for seen in provider.seen] == ["big", "big", "small", "seeing", "long", "handy"]
    provider.brain = hang
    assert (await proxy.chat("Prove it.", model="auto")).status == 504


async def test_a_route_holds_for_the_conversation(start, provider):
    proxy = await start(ROUTES)
    provider.brain = call("status", job="1")
    await play(proxy, native, lambda step: f"result {step} " * 500, 4, model="auto")
    assert {seen.body["model"] for seen in provider.seen} == {"small"}
