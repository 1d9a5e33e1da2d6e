"""A provider that refuses what the three APIs are documented to refuse. It shares no code with the proxy.

It signs each thinking block over all that came before, and remembers which reasoning item each output item needs.
"""

import hashlib
import json
import secrets
from dataclasses import dataclass, field
from itertools import pairwise

from aiohttp import web

from tests.support.provider import Provider, Say

SIGNING = ("claude-opus-5-5", "claude-haiku-5-5", "big")  # a deployment's name need not tell what it is
REFUSED = {
    "claude-opus-5-5": ("budget_tokens", "temperature"),
    "claude-haiku-5-5": ("budget_tokens", "temperature"),
    "claude-haiku-4-5": ("inference_geo", "adaptive", "effort"),
    "gpt-6-luna": ("temperature",),
    "gpt-4.1": ("reasoning", "reasoning_effort"),
}
MOST_OUTPUT = {"claude-haiku-4-5": 64_000, "gpt-4.1": 32_768}
THREAD_SETTINGS = ("model", "thinking", "tool_choice")
BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


@dataclass
class Act(Say):
    """Forms: `code` calls from the model's own code, `paused` is to be continued, `shell` calls the shell tool,
    `screen` calls the computer tool, and `two` says two messages first."""

    form: str = ""


class Invalid(Exception):
    pass


def need(condition, message):
    if not condition:
        raise Invalid(message)


def parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def of_type(blocks, *kinds):
    return [block for block in blocks if block.get("type") in kinds]


def plain(value):
    """As the model sees it: without cache marks, and with a string as one text block."""
    if isinstance(value, list):
        return list(map(plain, value))
    if not isinstance(value, dict):
        return value
    return {key: plain(parts(own) if key == "content" else own) for key, own in value.items() if key != "cache_control"}


def signatures(body):
    """For thinking in each message, and then for that of the reply."""
    running = hashlib.sha256(json.dumps(plain([body.get("system"), body.get("tools")]), sort_keys=True).encode())
    for message in body["messages"]:
        yield running.hexdigest()
        running.update(json.dumps(plain(message), sort_keys=True).encode())
    yield running.hexdigest()


def check_settings(body, limit):
    thinking = body.get("thinking") or {}
    given = {*body, *thinking, thinking.get("type"), *body.get("output_config", ())}
    for name in REFUSED.get(body["model"], ()):
        need(name not in given, f"`{name}` is not supported with this model.")
    most = MOST_OUTPUT.get(body["model"], 128_000)
    need((limit or 0) <= most, f"max_tokens: {limit} > {most}, which is the maximum for this model")
    need(body.get("temperature", 1) <= (1 if "claude" in body["model"] else 2), "temperature: out of range")
    if "budget_tokens" in thinking:
        need(1024 <= thinking["budget_tokens"] < (limit or most), "budget_tokens must be from 1024 to below the limit")
    need(body.get("min_tokens", 0) <= (limit or most), "min_tokens must not be above the limit")


def check_signatures(body, thinking_of):
    for message, wanted in zip(body["messages"], signatures(body), strict=False):
        for block in thinking_of(message):
            need(body["model"] not in SIGNING or block["signature"] in (wanted, "unbound"), BOUND)


def check_chat(body):
    waiting = set()
    for message in body["messages"]:
        kinds = ("text", "image_url") if message["role"] == "user" else ("text",)
        need(all(part["type"] in kinds for part in parts(message.get("content"))), "invalid content part")
        need(not message.get("prefix") or message is body["messages"][-1], "only the last message may be a prefix")
        if message["role"] == "tool":
            need(message["tool_call_id"] in waiting, "a tool message must answer a preceding tool call")
            waiting.remove(message["tool_call_id"])
        else:
            need(not waiting, "tool calls must be followed by tool messages")
            waiting = {call["id"] for call in message.get("tool_calls", ())}
    need(not waiting, "tool calls must be followed by tool messages")
    need(body.get("tools") or "tool_choice" not in body, "tool_choice needs tools")
    need(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
    check_signatures(body, lambda message: message.get("thinking_blocks", ()))


def check_messages(body, earlier):
    """`earlier` is the part of the history that the provider holds."""
    messages = earlier + body["messages"]
    need(messages[0]["role"] == "user", "the first message must be a user's")
    for message, following in pairwise(messages):
        need(message["role"] != "system" or following["role"] == "assistant", "a system turn is misplaced")
    calls, running = [], set()
    for message in messages:
        blocks = parts(message["content"])
        need(blocks and all(block["text"].strip() for block in of_type(blocks, "text")), "content must not be empty")
        results = of_type(blocks, "tool_result")
        answered = sorted(result["tool_use_id"] for result in results)
        need(answered == sorted(call["id"] for call in calls), "each tool_use needs one tool_result straight after")
        need(blocks[: len(results)] == results, "tool results must come first")
        if any("caller" in call for call in calls):
            need(blocks == results, "a turn that answers a programmatic call takes only tool_result blocks")
        calls = of_type(blocks, "tool_use")
        running |= {block["id"] for block in of_type(blocks, "server_tool_use")}
        parents = [block["tool_use_id"] for block in of_type(blocks, "code_execution_tool_result")]
        parents += [call["caller"]["tool_id"] for call in calls if "caller" in call]
        need(running.issuperset(parents), "no such server_tool_use")
    need(not calls, "each tool_use needs one tool_result straight after")
    if not earlier:
        check_signatures(body, lambda message: of_type(parts(message["content"]), "thinking"))


def check_responses(body, earlier, reasoning_of):
    own = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    items, waiting, ids = earlier + own, set(), set()
    need(body.get("max_output_tokens", 16) >= 16, "the limit is below 16")
    for item, following in pairwise([*items, {}]):
        kind, output = item.get("type", "message"), item.get("output")
        need(reasoning_of.get(item.get("id")) in {None, *ids}, "an item came without its required 'reasoning' item")
        ids.add(item.get("id"))
        if kind == "reasoning":
            need(reasoning_of.get(following.get("id")) == item["id"], "'reasoning' came without its following item")
        elif kind == "message":
            kinds = ("output_text",) if item["role"] == "assistant" else ("input_text", "input_image")
            need(isinstance(item["content"], str) or item["content"] == of_type(item["content"], *kinds), "bad part")
        elif kind.endswith("_call"):
            waiting.add(item["call_id"])
        elif kind.endswith("_output"):
            need(item["call_id"] in waiting, "no tool call found for an output")
            waiting.remove(item["call_id"])
        if kind == "shell_call_output":
            is_whole = isinstance(output, list) and all(set(part) == {"stdout", "stderr", "outcome"} for part in output)
            need(is_whole, "a shell's output lists stdout, stderr and outcome")
        elif kind == "computer_call_output":
            need(isinstance(output, dict) and "content" not in item, "a computer's output is a screenshot")
        elif kind == "function_call_output":
            need(isinstance(output, str) or output == of_type(output, "input_text", "input_image"), "bad part")
    need(not waiting, "no tool output found for a call")


def thought(body):
    signature = list(signatures(body))[-1] if body["model"] in SIGNING else "unbound"
    return {"type": "thinking", "thinking": "Let me see.", "signature": signature}


def new_id(prefix):
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass
class StrictProvider(Provider):
    refused: list = field(default_factory=list)  # why, for each invalid request

    def __post_init__(self):
        super().__post_init__()
        self.histories, self.settings, self.reasoning_of = {}, {}, {}

    def earlier(self, body):
        id = body.get("previous_response_id") or body.get("thread", {}).get("previous_message_id")
        need(id is None or id in self.histories, "no such reply to continue")
        if id and "thread" in body:
            need(self.settings[id] == list(map(body.get, THREAD_SETTINGS)), "a thread's settings can't change")
        return id, self.histories.get(id, [])

    def check(self, seen):
        try:
            check_settings(seen.body, seen.limit)
            earlier = self.earlier(seen.body)[1]
            if seen.api == "chat":
                check_chat(seen.body)
            elif seen.api == "messages":
                check_messages(seen.body, earlier)
            else:
                check_responses(seen.body, earlier, self.reasoning_of)
        except Invalid as invalid:
            self.refused.append(str(invalid))
            error = {"type": "invalid_request_error", "message": str(invalid)}
            return web.json_response({"type": "error", "error": error}, status=400)
        return None

    async def answer(self, seen, say):
        """Of streams, only those of Messages think, and none is kept or has a form."""
        response = await super().answer(seen, say)
        if seen.body.get("stream"):
            return response
        reply = json.loads(response.body)
        getattr(self, f"finish_{seen.api}")(seen.body, reply, getattr(say, "form", ""))
        return web.json_response(reply)

    def events(self, seen, say, reply):
        for kind, event in super().events(seen, say, reply):
            if seen.api == "messages" and "index" in event:
                event["index"] += 1
            yield kind, event
            if seen.api == "messages" and kind == "start":
                block = thought(seen.body)
                delta = {"type": "signature_delta", "signature": block["signature"]}
                yield "item", {"type": "content_block_start", "index": 0, "content_block": block | {"signature": ""}}
                yield "item", {"type": "content_block_delta", "index": 0, "delta": delta}
                yield "item", {"type": "content_block_stop", "index": 0}

    def finish_chat(self, body, reply, form):
        if "claude" in body["model"]:  # as gateways carry it
            reply["choices"][0]["message"]["thinking_blocks"] = [thought(body)]

    def finish_messages(self, body, reply, form):
        id, earlier = self.earlier(body)
        history, blocks = earlier + body["messages"], reply["content"]
        said = [block for message in history for block in parts(message["content"])]
        ended = {block["tool_use_id"] for block in of_type(said, "code_execution_tool_result")}
        opening = [thought(body)] + [
            {"type": "code_execution_tool_result", "tool_use_id": block["id"], "content": []}
            for block in of_type(said, "server_tool_use")
            if block["id"] not in ended
        ]
        if form in ("code", "paused"):
            code = {"type": "server_tool_use", "id": new_id("srvtoolu"), "name": "code_execution", "input": {}}
            caller = {"type": "code_execution_20260120", "tool_id": code["id"]}
            blocks = [code, *(call | {"caller": caller} for call in of_type(blocks, "tool_use") if form == "code")]
            reply["stop_reason"] = "tool_use" if form == "code" else "pause_turn"
        reply["content"] = opening + blocks
        if "thread" in body:
            self.histories.pop(id, None)  # each reply can be continued once
            self.histories[reply["id"]] = [*history, {"role": "assistant", "content": reply["content"]}]
            self.settings[reply["id"]] = list(map(body.get, THREAD_SETTINGS))

    def finish_responses(self, body, reply, form):
        items = reply["output"]
        for call in of_type(items, "function_call") if form in ("shell", "screen") else ():
            action = {"commands": [call.pop("name"), call.pop("arguments")]}
            call |= {"type": "shell_call" if form == "shell" else "computer_call", "action": action}
        for text in ("Then this.", "First this.") * (form == "two"):
            content = [{"type": "output_text", "text": text}]
            items.insert(0, {"type": "message", "id": new_id("msg"), "role": "assistant", "content": content})
        reasoning = {"type": "reasoning", "id": new_id("rs"), "summary": [], "encrypted_content": "gAAAA"}
        self.reasoning_of |= {item["id"]: reasoning["id"] for item in items}
        items.insert(0, reasoning)
        own = body["input"] if isinstance(body["input"], list) else []
        self.histories[reply["id"]] = self.earlier(body)[1] + own + items
