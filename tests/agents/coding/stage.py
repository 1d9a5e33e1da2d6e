"""A scripted provider that plays a part for each thread of a coding agent, and says what each was sent."""

import inspect
from dataclasses import replace

from aiohttp import web

from tests.agents.coding.launchers import COMPACT_AT
from tests.support.provider import Provider, Say

SUMMARY = "<summary>The work has begun, and goes on.</summary>"


def filling(say):
    """So long a reply that the agent compacts its history before the next call."""
    return replace(say, tokens=COMPACT_AT - 4000)


class Stage(Provider):
    def cast(self, agent, **parts):
        """Each part is an iterable of replies, or of awaitables that give one. The last is repeated."""
        self.agent, self.parts = agent, {name: iter(replies) for name, replies in parts.items()}
        self.seen, self.bill, self.brain = [], 0, self.speak
        self.last, self.calls = {"title": Say("Some work"), "compaction": Say(SUMMARY)}, {}

    def count(self, part):
        return len(self.calls.get(part, ()))

    def heard(self, part, text):
        return any(text in seen.text for seen in self.calls.get(part, ()))

    def check(self, seen):
        if seen.request.method != "POST":
            return lambda seen: web.Response(status=426 if "Upgrade" in seen.headers else 404)

    async def speak(self, seen):
        seen.part = part = self.agent.part(seen)
        seen.made = []
        self.calls.setdefault(part, []).append(seen)
        if part == "compaction" and seen.api == "responses":
            self.last[part] = Say("", (("compaction", SUMMARY),))
        say = next(self.parts.get(part, iter(())), None) or self.last[part]
        self.last[part] = seen.say = await say if inspect.isawaitable(say) else say
        return seen.say

    def events(self, seen, say, reply):
        seen.made = reply.calls
        for kind, data in super().events(seen, say, reply):
            if seen.api == "responses" and "item" in data:
                data = data | {"item": _codex_item(data["item"])}
            elif seen.api == "responses" and "response" in data:
                output = [_codex_item(item) for item in data["response"]["output"]]
                data = data | {"response": data["response"] | {"output": output}}
            yield kind, data


def _codex_item(item):
    """The kinds of output that only Codex asks for are scripted as function calls."""
    namespace, _, name = item.get("name", "").rpartition(".")
    if name == "compaction":
        return {"type": "compaction", "id": f"cmp_{item['call_id']}", "encrypted_content": item["call_id"]}
    if name == "exec":
        own = {"type": "custom_tool_call", "id": f"ctc_{item['call_id']}", "input": item["arguments"]}
        return {key: value for key, value in item.items() if key != "arguments"} | own
    return item | {"namespace": namespace, "name": name} if namespace else item
