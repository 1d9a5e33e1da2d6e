"""The model behind a team: a scripted provider that plays every part, and keeps sessions as OpenAI does."""

import json
import re
import secrets
from collections import Counter
from dataclasses import dataclass, field, replace

from aiohttp import web

from tests.support.provider import Provider, Say, call

TASK = "Take stock of the whole warehouse, and tell me what we should order."
ANSWER = "The stocktaking is done, and nothing needs ordering."
GOODS = re.findall(
    r"\w+",
    "bolts candles drills easels funnels gloves hinges inks jugs kettles ladders mops nails oars pails quilts ropes "
    "saws tents urns",
)
PLACES = ("top", "bottom", "left", "right", "middle", "back", "front", "corner")
CONTEXT = "The auditors come on Monday, so be exact."


def brief(goods):
    return f"Count all the {goods} in the warehouse, and report any that are damaged."


def report(goods):
    return f"I counted the {goods}, and none of them is damaged."


@dataclass
class Plan:
    """The lead hands out each part; a worker looks at some shelves for it, then reports or hands on."""

    parts: list = field(default_factory=lambda: GOODS[:3])
    shelves: tuple = PLACES[:2]
    at_once: int = 1  # parts handed out in one reply, where workers are tools
    workers: int | None = None  # in a ring of handoffs; one for each part by default
    tokens: int | None = None  # billed for each reply


class Team(Provider):
    def follow(self, plan):
        self.plan, self.seen, self.bill = plan, [], 0
        self.handed_out, self.looked = 0, Counter()
        self.inputs, self.items = {}, []
        self.brain = self.think

    def think(self, seen):
        if "/conversations" in seen.request.path:
            return self.keep(seen)
        if seen.api == "compact":
            return self.compact(seen, self.plan.tokens or 50)
        tools = [tool.get("function", tool)["name"] for tool in seen.body.get("tools") or ()]
        transfer = next((name for name in tools if name.startswith("transfer_to")), None)
        say = self.work(seen, transfer) if "look_up" in tools else self.lead(tools, transfer)
        return replace(say, tokens=self.plan.tokens)

    def lead(self, tools, transfer):
        parts = self.plan.parts[self.handed_out :][: self.plan.at_once if "ask_worker" in tools else 1]
        if not (parts and tools):
            return Say(ANSWER)
        self.handed_out += len(parts)
        self.looked.clear()
        if transfer:
            return call(transfer)
        if "ask_worker" in tools:
            return Say("", tuple(("ask_worker", json.dumps({"input": brief(goods)})) for goods in parts))
        return call("delegate_work_to_coworker", task=brief(parts[0]), context=CONTEXT, coworker="worker_1")

    def work(self, seen, transfer):
        briefed = re.findall(brief(r"(\w+)"), seen.text)
        goods = briefed[-1] if briefed else self.plan.parts[max(0, self.handed_out - 1)]
        if shelves := self.plan.shelves[self.looked[goods] :]:
            self.looked[goods] += 1
            return call("look_up", shelf=f"{shelves[0]} {goods}")
        if transfer and transfer != "transfer_to_lead":
            self.handed_out = min(self.handed_out + 1, len(self.plan.parts))
        return call(transfer) if transfer else Say(report(goods))

    async def answer(self, seen, say):
        response = await super().answer(seen, say)
        self.inputs[next(reversed(self.stored))] = seen.body.get("input")
        return response

    def compact(self, seen, tokens_out):
        """Gives the user's messages and one opaque item. No limit can be put on its output."""
        previous = seen.body.get("previous_response_id")
        items = [*self.inputs.get(previous, ()), *seen.body.get("input", ())]
        tokens_in = self.stored.get(previous, 0) + len(json.dumps(seen.body.get("input", ""))) // 4
        self.charge(seen, tokens_in, tokens_out)
        output = [as_stored(item) for item in items if item.get("role") == "user"]
        output.append({"type": "compaction", "id": f"cmp_{new_id()}", "encrypted_content": new_id()})
        usage = {"input_tokens": tokens_in, "output_tokens": tokens_out, "total_tokens": tokens_in + tokens_out}
        usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        head = {"id": f"resp_{new_id()}", "object": "response.compaction", "created_at": 1}
        return web.json_response(head | {"output": output, "usage": usage})

    def keep(self, seen):
        """The free routes of one stored conversation."""
        if seen.api == "conversations":
            return web.json_response({"id": f"conv_{new_id()}", "object": "conversation", "created_at": 1})
        if seen.request.method == "POST":
            self.items += (items := [as_stored(item) for item in seen.body["items"]])
        else:
            items = self.items if seen.request.query.get("order") == "asc" else self.items[::-1]
        return web.json_response({"object": "list", "data": items, "has_more": False})


def new_id():
    return secrets.token_hex(12)


def as_stored(item):
    if isinstance(item.get("content"), str):
        item = item | {"content": [{"type": "input_text", "text": item["content"]}]}
    return {"type": "message", "id": f"item_{new_id()}", "status": "completed"} | item
