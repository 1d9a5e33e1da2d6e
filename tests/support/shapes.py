"""Agents that keep every reply as it came, one for each shape of request. They are valid without the proxy."""

import copy
import json
import random

from tests.support.agents import SCHEMA
from tests.support.proxies import user
from tests.support.strict import Act, of_type, parts

MOVED_ON = "The job has left the queue, and a worker is building it."


class ChatShape:
    path, field, model = "/v1/chat/completions", "messages", "gpt-6-luna"

    def __init__(self, proxy, provider, seed=0, forms=("",), system_turns=0, **fields):
        """`system_turns` is the share of steps that end in one."""
        self.proxy, self.provider, self.random = proxy, provider, random.Random(seed)
        self.forms, self.system_turns = forms, system_turns
        self.fields = {"model": self.model} | self.own_fields() | fields
        self.history, self.actions = [user(f"Check the jobs of batch {seed}.")], []

    def own_fields(self):
        return {"tools": [{"type": "function", "function": {"name": "status", "parameters": SCHEMA}}]}

    def body(self):
        return self.fields | {self.field: self.history}

    async def step(self, job, result, *, count=1, form=None, first=()):
        """The model calls a tool for the job, or speaks without one. `first` are replies to give before that."""
        form = self.random.choice(self.forms) if form is None else form
        calls = tuple(("status", json.dumps({"job": f"{job}{'+' * n}"})) for n in range(count if job else 0))
        act = Act("", calls, form=form) if calls else Act("That is all I found.")
        script = list(first)
        self.provider.brain = lambda seen: self.think(seen, script, act)
        answer = await self.proxy.send("POST", self.path, json=self.body())
        self.actions += answer.actions
        if answer.status == 200:
            self.keep(answer.json, MOVED_ON if "nudged" in answer.actions else result)
            if self.random.random() < self.system_turns and self.history[-1].get("role") != "assistant":
                self.history.append({"role": "system", "content": "Keep your replies short."})
        return answer

    def think(self, seen, script, act):
        if not seen.body.keys() & {"tools", "thread"} or "You can't use tools" in seen.text:
            return Act("Every job so far is pending.")
        say = script.pop(0) if script else act
        return say(seen) if callable(say) else say

    def spelled(self, result, kind="text"):
        return [{"type": kind, "text": result}] if result and self.random.random() < 0.3 else result

    def keep(self, reply, result):
        message = reply["choices"][0]["message"]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": self.spelled(result)}
            for call in message.get("tool_calls", ())
        ]
        self.history += [message, *(results or [self.speak()])]

    def speak(self):
        return user(f"Now look into {''.join(self.random.choices('bcdfghjklmnp', k=12))} for me, please.")


class ResponsesShape(ChatShape):
    path, field = "/v1/responses", "input"

    def own_fields(self):
        return {"tools": [{"type": "function", "name": "status", "parameters": SCHEMA}, {"type": "shell"}]}

    def keep(self, reply, result):
        outputs = {
            "function_call": self.spelled(result, "input_text"),
            "shell_call": [{"stdout": result, "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
            "computer_call": {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{result[:40]}"},
        }
        results = [
            {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": outputs[call["type"]]}
            for call in of_type(reply["output"], *outputs)
        ]
        self.history += reply["output"] + (results or [self.speak()])


class StoredShape(ResponsesShape):
    def keep(self, reply, result):
        self.history = []
        super().keep(reply, result)
        self.history, self.fields["previous_response_id"] = self.history[len(reply["output"]) :], reply["id"]


class MessagesShape(ChatShape):
    path, model = "/v1/messages", "claude-opus-5-5"

    def own_fields(self):
        return {"max_tokens": 4000, "system": "You check jobs.", "tools": [{"name": "status", "input_schema": SCHEMA}]}

    def body(self):
        """The cache mark moves to the last block, and a turn that loses it is a string again."""
        last = copy.deepcopy(self.history[-1])
        last["content"] = parts(last["content"])
        last["content"][-1]["cache_control"] = {"type": "ephemeral"}
        return self.fields | {"messages": [*self.history[:-1], last]}

    def keep(self, reply, result):
        self.history.append({"role": "assistant", "content": reply["content"]})
        results = [
            {"type": "tool_result", "tool_use_id": call["id"], "content": self.spelled(result)}
            for call in of_type(reply["content"], "tool_use")
        ]
        if reply["stop_reason"] != "pause_turn":
            self.history.append(user(results) if results else self.speak())


class ThreadShape(MessagesShape):
    def own_fields(self):
        return super().own_fields() | {"thread": {"type": "create"}, "tool_choice": {"type": "auto"}}

    def keep(self, reply, result):
        super().keep(reply, result)
        self.history = self.history[-1:]
        self.fields = {key: value for key, value in self.fields.items() if key not in ("system", "tools")}
        self.fields["thread"] = {"type": "continue", "previous_message_id": reply["id"]}


BUDGET = {"model": "claude-sonnet-4-6", "max_tokens": 9000, "thinking": {"type": "enabled", "budget_tokens": 8000}}
ADAPTIVE = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "inference_geo": "us"}
SHAPES = {
    "chat": (ChatShape, {"system_turns": 0.3}),
    "chat with signed thinking": (ChatShape, {"model": "claude-opus-5-5"}),
    "chat with a budget": (ChatShape, BUDGET),
    "responses": (ResponsesShape, {"forms": ("", "two"), "system_turns": 0.3}),
    "responses with built-in tools": (ResponsesShape, {"forms": ("", "shell", "shell", "screen")}),
    "stored responses": (StoredShape, {"forms": ("", "two", "shell")}),
    "messages": (MessagesShape, ADAPTIVE),
    "messages with system turns": (MessagesShape, {"system_turns": 0.7}),
    "messages with code": (MessagesShape, {"forms": ("", "", "code", "paused")}),
    "messages with a budget": (MessagesShape, BUDGET | {"temperature": 1}),
    "a thread": (ThreadShape, BUDGET),
}
