"""The strict provider is the judge of our edits, so it must refuse each bad shape."""

import pytest

from tests.support.proxies import Proxy, user
from tests.support.shapes import BUDGET, SHAPES
from tests.support.strict import StrictProvider

NOTE = {"type": "text", "text": "A note."}


@pytest.fixture
async def provider(another_provider):
    return await another_provider(StrictProvider)


@pytest.fixture
async def directly(provider, cleanup):
    client = Proxy(provider.url.removesuffix("/v1"))
    cleanup.push_async_callback(client.http.close)
    return lambda shape: SHAPES[shape][0](client, provider, **SHAPES[shape][1] | {"system_turns": 0})


def setting(**fields):
    return lambda agent: agent.fields.update(fields)


def adding(*items):
    return lambda agent: agent.history.extend(items)


def without(start, end=None):
    return lambda agent: agent.history.__delitem__(slice(start, end))


def changing(index, **fields):
    return lambda agent: agent.history[index].update(fields)


def extending(index, key, part):
    return lambda agent: agent.history[index][key].append(part)


FAULTS = [
    ("messages", "", changing(0, content="Another task."), "bound to a different"),
    ("messages", "", extending(2, "content", NOTE), "bound to a different"),
    ("messages", "", without(1, 3), "bound to a different"),
    ("messages", "", lambda agent: agent.history[1]["content"].pop(0), "bound to a different"),
    ("messages", "", setting(system="Other orders."), "bound to a different"),
    ("messages", "", adding({"role": "system", "content": "Be brief."}, user("A note.")), "system turn"),
    ("messages", "", lambda agent: agent.history[-1]["content"].insert(0, NOTE), "come first"),
    ("messages", "", changing(-1, content="No result."), "needs one tool_result"),
    ("messages", "", adding(user(" ")), "empty"),
    ("messages", "", without(0, 1), "first message"),
    ("messages", "code", extending(-1, "content", NOTE), "programmatic"),
    ("messages", "code", without(1, 3), "no such server_tool_use"),
    ("messages", "", setting(model="claude-haiku-4-5"), "inference_geo"),
    ("messages", "", setting(model="claude-haiku-5-5", temperature=0.5), "temperature"),
    ("messages with a budget", "", setting(model="claude-haiku-5-5"), "budget_tokens"),
    ("messages with a budget", "", setting(max_tokens=8000), "below the limit"),
    ("a thread", "", setting(tool_choice={"type": "none"}), "can't change"),
    ("a thread", "", setting(thinking=BUDGET["thinking"] | {"budget_tokens": 2000}), "can't change"),
    ("a thread", "", lambda agent: agent.fields.update(thread=agent.provider.seen[-1].body["thread"]), "no such reply"),
    ("chat", "", without(1, 2), "must answer"),
    ("chat", "", without(2, 3), "followed by tool messages"),
    ("chat", "", changing(-1, content=[NOTE | {"type": "input_text"}]), "content part"),
    ("chat", "", adding({"role": "assistant", "content": "So", "prefix": True}, user("A note.")), "prefix"),
    ("chat", "", setting(model="gpt-4.1", max_tokens=40_000), "maximum"),
    ("chat", "", setting(max_tokens=10, min_tokens=20), "min_tokens"),
    ("chat with a budget", "", setting(max_tokens=2000), "below the limit"),
    ("chat with signed thinking", "", without(1, 3), "bound to a different"),
    ("responses", "shell", extending(-1, "output", NOTE | {"type": "input_text"}), "shell's output"),
    ("responses", "screen", changing(-1, output="A note."), "screenshot"),
    ("responses", "two", without(1, 3), "required 'reasoning'"),
    ("responses", "", without(2, 4), "following item"),
    ("responses", "", without(1, 3), "no tool call"),
    ("responses", "", without(-1), "no tool output"),
    ("responses", "", adding(user([NOTE])), "bad part"),
    ("responses", "", setting(max_output_tokens=15), "below 16"),
    ("stored responses", "", setting(previous_response_id="resp_other"), "no such reply"),
]


@pytest.mark.parametrize(("shape", "form", "spoil", "why"), FAULTS, ids=[f"{each[0]}: {each[3]}" for each in FAULTS])
async def test_it_refuses(directly, provider, shape, form, spoil, why):
    agent = directly(shape)
    assert [(await agent.step(job, "pending", form=form)).status for job in "ab"] == [200, 200]
    spoil(agent)
    assert (await agent.step("c", "pending")).status == 400
    assert why in provider.refused[0]


async def test_it_accepts_a_history_without_a_spoilt_block_and_all_later_ones(directly):
    agent = directly("messages")
    for job in "abc":
        await agent.step(job, "pending")
    agent.history[2]["content"].append(NOTE)
    for message in agent.history[3::2]:
        del message["content"][0]
    assert (await agent.step("d", "pending")).status == 200
