"""History that the provider keeps or compacts continues its thread, under the same cap."""

import json

import pytest
from aiohttp import web

from tests.support.fleet import progress, word
from tests.support.provider import Say
from tests.support.proxies import user

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"])


@pytest.mark.parametrize("cap", [25, 0.5])
async def test_a_messages_thread_is_one_conversation_within_its_cap(start_fleet, provider, cap):
    fleet, kept = await start_fleet({"conversation": {"max_usd": cap}}), {}

    async def with_kept_history(seen):
        provider.stored[None] = kept.get(seen.body["thread"].get("previous_message_id"), 0)
        response = await provider.answer(seen, Say("", progress().calls, tokens=200))
        reply = json.loads(response.body)
        kept[reply["id"]] = reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"]
        return response

    provider.brain, answers = with_kept_history, []
    turn = {"thread": {"type": "create"}, "messages": [user("Read every file in the archive.")]}
    for _ in range(40):
        answer = await fleet.next.send("POST", "/v1/messages", json={"model": "big", "max_tokens": 200} | turn)
        answers.append(answer)
        if answer.status == 200:
            result = {"type": "tool_result", "tool_use_id": answer.json["content"][0]["id"], "content": word()}
            turn = {"thread": {"type": "continue", "previous_message_id": answer.json["id"]}}
            turn["messages"] = [user([result])]
    assert len({(answer.conversation, answer.headers["x-loopfuse-thread"]) for answer in answers}) == 1
    assert answers[-1].code == (None if cap == 25 else "budget_exceeded")
    assert 0.4e9 < provider.bill <= cap * 1e9
    (only,) = await fleet.tree(answers[0].conversation)
    assert round(only["spent_usd"] * 1e9) == provider.bill


async def test_compaction_is_metered_and_capped_and_continues_its_thread(start_fleet, provider):
    def compact(seen):
        provider.charge(seen, 1000, 500)
        output = [{"type": "compaction", "id": f"cmp_{word()}", "encrypted_content": word()}]
        usage = {"input_tokens": 1000, "output_tokens": 500, "total_tokens": 1500}
        return web.json_response({"id": f"resp_{word()}", "output": output, "usage": usage})

    fleet = await start_fleet("conversation: {max_usd: 0.3}")
    provider.brain = lambda seen: compact(seen) if seen.api == "compact" else Say(f"I have read {word()}.")
    task, answers = user("Read all of this. " + "Some words. " * 330), []
    history = [task]
    for path in ["/v1/responses", "/v1/responses/compact"] * 10:
        answers.append(answer := await fleet.next.send("POST", path, json={"model": "big", "input": history}))
        if answer.status != 200:
            break
        history = [task, *answer.json["output"]] if "compact" in path else history + answer.json["output"]
    assert (len(answers) > 3, answers[-1].code, provider.bill <= 0.3e9) == (True, "budget_exceeded", True)
    assert len({(answer.conversation, answer.headers["x-loopfuse-thread"]) for answer in answers}) == 1
    (only,) = await fleet.tree(answers[0].conversation)
    assert round(only["spent_usd"] * 1e9) == provider.bill


async def test_items_are_added_to_a_stored_conversation_unchanged(start_fleet, provider):
    fleet, body = await start_fleet(), b'{"items": [{"role": "user", "content": "Remember the lid."}]}'
    id = (await fleet.next.send("POST", "/v1/conversations", json={})).json["id"]
    answer = await fleet.next.send("POST", f"/v1/conversations/{id}/items", data=body)
    seen = provider.seen[-1]
    assert (answer.status, seen.request.path, seen.raw) == (200, f"/v1/conversations/{id}/items", body)


@pytest.mark.parametrize("policy", ["", "mode: shadow"])
async def test_a_websocket_is_told_to_use_plain_http(start_fleet, provider, policy):
    headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
    answer = await (await start_fleet(policy)).next.send("GET", "/v1/responses", headers=headers)
    assert (answer.status, answer.code, provider.seen) == (426, "unguarded_endpoint", [])
