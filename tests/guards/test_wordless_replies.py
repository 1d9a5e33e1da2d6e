"""A reply without text or calls is not empty if it holds other output."""

import pytest
from aiohttp import web

from tests.support.provider import sse
from tests.support.proxies import user
from tests.support.shapes import MessagesShape
from tests.support.strict import StrictProvider

USAGE = {"input_tokens": 9, "output_tokens": 5}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}


def chat(message):
    choice = {"index": 0, "finish_reason": "stop"}
    events = [sse({"choices": [choice | {"delta": message}]}), b"data: [DONE]\n\n"]
    return "chat/completions", {"choices": [choice | {"message": message}]}, events


def responses(item):
    body = {"status": "completed", "output": [item], "usage": USAGE}
    return "responses", body, [sse({"type": "response.completed", "response": body}, "responses")]


def messages(block):
    events = [
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ]
    return "messages", {"content": [block], "usage": USAGE}, [sse(event, "messages") for event in events]


# name: (the reply, whether it is empty)
REPLIES = {
    "speech": (chat({"audio": {"id": "audio_1", "data": "AAAA"}}), False),
    "a chat image": (chat({"images": [{"type": "image_url", "image_url": {"url": "data:,"}}]}), False),
    "a generated image": (responses({"type": "image_generation_call", "result": "AAAA"}), False),
    "a search": (messages(SEARCH), False),
    "reasoning in chat": (chat({"reasoning": "Hm."}), True),
    "reasoning": (responses({"type": "reasoning", "summary": []}), True),
    "thinking": (messages({"type": "thinking", "thinking": ""}), True),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", REPLIES)
async def test_one_prompt_sent_again_and_again(start, provider, name, stream):
    (path, body, events), is_empty = REPLIES[name]

    async def respond(_):
        if stream:
            return web.Response(body=b"".join(events), content_type="text/event-stream")
        return web.json_response(body)

    proxy, provider.brain = await start(), respond
    prompt = {"input": "A fox."} if path == "responses" else {"messages": [user("A fox.")], "max_tokens": 100}
    request = {"model": "big", "stream": stream} | prompt
    codes = {(await proxy.send("POST", f"/v1/{path}", json=request)).code for _ in range(8)}
    assert codes == ({None, "loop_detected"} if is_empty else {None})


async def test_a_turn_may_pause_many_times_and_is_one_conversation(start, another_provider):
    provider = await another_provider(StrictProvider)
    agent = MessagesShape(await start(upstream=provider.url), provider, forms=("paused",))
    answers = [await agent.step("a", "") for _ in range(15)]
    assert {(answer.status, answer.conversation) for answer in answers} == {(200, answers[0].conversation)}
