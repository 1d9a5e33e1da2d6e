import json

import pytest

from tests.support.histories import OPENING, SHAPES, native, play
from tests.support.provider import Say, call
from tests.support.proxies import user


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters or {"type": "object"}}}


async def stopped(start, provider, shape, history=OPENING, **options):
    keep, say = SHAPES[shape]
    proxy = await start("{on_stop: answer, conversation: {max_steps: 2}}")
    provider.brain = lambda seen: (
        Say('It says "pending".') if "final answer now" in seen.text else say(len(provider.seen))
    )
    history = (await play(proxy, keep, "result {}".format, 2, history, **options))[-1].history
    return await proxy.chat(history, **options)


async def test_a_react_agent_gets_a_thought_and_a_final_answer(start, provider):
    thought, answer = (await stopped(start, provider, "one growing message")).message["content"].splitlines()
    assert (thought[:8], answer) == ("Thought:", 'Final Answer: It says "pending".')


async def test_a_code_agent_gets_code_in_which_the_answer_stays_text(start, provider):
    code = (await stopped(start, provider, "code agent")).message["content"].split("<code>")[1].removesuffix("</code>")
    answers = []
    exec(code, {"final_answer": answers.append})
    assert answers == ['It says "pending".']


async def test_a_final_answer_tool_is_called(start, provider):
    tools = [tool("status"), tool("final_answer", {"properties": {"result": {}}})]
    answer = await stopped(start, provider, "calls as text", tools=tools, tool_choice="required")
    function = answer.message["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == ("final_answer", {"result": 'It says "pending".'})
    assert provider.seen[-1].body["tool_choice"] == "none"


async def test_structured_output_gets_the_error(start, provider):
    answer = await stopped(start, provider, "native", response_format={"type": "json_object"})
    assert (answer.status, answer.code) == (400, "step_limit")


async def test_the_fixed_text_is_used_when_no_last_call_fits(start, provider):
    proxy = await start("{on_stop: answer, conversation: {max_usd: 0.05}, answers: {stop: Out of money.}}")
    provider.brain = Say(tokens=10**6)
    await proxy.chat(id="one")
    assert (await proxy.chat(id="one")).message["content"] == "Out of money."
    assert (len(provider.seen), provider.bill <= 0.05e9) == (1, True)


FAULTS = {
    "unknown_tool": call("stats"),
    "invalid_arguments": Say("", (("status", '{"job": '),)),
}


@pytest.mark.parametrize("finding", FAULTS)
async def test_faulty_calls_are_always_counted_and_asked_for_again_only_once(start, provider, finding):
    provider.brain = FAULTS[finding]
    counting = await start()
    await counting.chat(tools=[tool("status")], stream=True)
    assert (await counting.metric("findings_total", finding=finding), len(provider.seen)) == (1, 1)
    asking = await start("tools: {invalid_calls: reask}")
    assert (await asking.chat(tools=[tool("status")])).actions == ["reasked"]
    assert len(provider.seen) == 3


async def test_a_schema_can_neither_fetch_nor_stall(start, provider):
    proxy = await start("tools: {invalid_calls: reask}")
    provider.brain = call("status", job="a" * 50 + "!")
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}
    for schema in (
        {"$ref": f"{provider.url}/schema.json"},
        {"properties": {"job": {"pattern": "^(a+)+$"}}},
        {"$ref": "#/$defs/d0", "$defs": doubling},
    ):
        assert (await proxy.chat(tools=[tool("status", schema)])).status == 200
    assert [seen.api for seen in provider.seen] == ["chat"] * 3


@pytest.mark.parametrize("stream", [False, True])
async def test_an_invented_observation_is_cut(start, provider, stream):
    proxy = await start("tools: {invented_observations: cut}")
    provider.brain = Say("Action: status(1)\nObservation: it is done\nFinal Answer: done")
    answer = await proxy.chat(stream=stream)
    assert b'"Action: status(1)"' in answer.raw
    assert b"done" not in answer.raw


async def test_an_early_final_answer_is_asked_for_again_once(start, provider):
    proxy = await start("tools: {min_steps: 3}")
    provider.script += [Say("Final Answer: a guess"), call("status", job="1"), Say("Final Answer: checked")]
    first = await proxy.chat(tools=[tool("status")])
    second = await proxy.chat(native([user("Hello")], first.message, "fine"), tools=[tool("status")])
    assert (first.actions, second.message["content"], len(provider.seen)) == (["reasked"], "Final Answer: checked", 3)


async def test_every_ending_is_counted(start, provider, clock):
    proxy = await start("{tools: {final_markers: ['submit(']}, conversation: {max_steps: 2}}")
    provider.script += [Say("Action: submit(42)"), Say("Action: look(1)")]
    await proxy.chat("One")
    await proxy.chat("Two")
    provider.brain = call("status", job="1")
    await play(proxy, native, "result {}".format, 5)
    clock.time += 601
    await proxy.runtime.upkeep()
    assert [await proxy.metric("runs_total", ending=ending) for ending in ("finished", "stopped", "abandoned")] == [
        1,
        1,
        1,
    ]


async def test_a_reply_says_reasked_only_if_it_was(start, provider):
    proxy = await start("{tools: {invalid_calls: reask}, conversation: {max_usd: 0.05}}")
    provider.brain = call("stats")
    assert ((await proxy.chat(tools=[tool("status")], n=2, max_tokens=50)).actions, len(provider.seen)) == ([""], 1)
    provider.brain = Say("", call("stats").calls, tokens=1000)
    unaffordable = await proxy.chat(tools=[tool("status")], max_tokens=1000)
    assert (unaffordable.status, "reasked" in unaffordable.actions, len(provider.seen)) == (200, False, 2)
