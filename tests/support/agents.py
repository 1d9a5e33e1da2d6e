"""One small tool-calling agent for each API, on the vendors' own SDKs."""

import json

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"job": {"type": "string"}}, "required": ["job"]}
ERRORS = (openai.APIError, anthropic.APIError)


class ChatAgent:
    def __init__(self, url, stream=False, key="sk-caller", model="big", limit=None, task="Watch job 42.", **client):
        self.stream, self.model, self.limit = stream, model, limit
        self.history = [{"role": "user", "content": task}]
        self.client = self.connect(url, key, client)
        self.headers, self.text, self.waiting = None, "", []

    def connect(self, url, key, options):
        return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, **options)

    async def run(self, tool=lambda number: "pending", most=40):
        """Gives the final text, or None if it was still calling tools."""
        for number in range(most):
            await self.step()
            if not self.waiting:
                return self.text
            self.answer(tool(number))
        return None

    async def step(self):
        raw = await self.client.chat.completions.with_raw_response.create(
            model=self.model, messages=self.history, stream=self.stream, max_tokens=self.limit or openai.omit,
            tools=[{"type": "function", "function": {"name": "status", "parameters": SCHEMA}}],
        )  # fmt: skip
        self.headers, self.text, calls = raw.headers, "", []
        if self.stream:
            async for chunk in raw.parse():
                delta = chunk.choices[0].delta  # fails on a usage chunk that we did not ask for
                self.text += delta.content or ""
                for piece in delta.tool_calls or ():
                    if piece.id:
                        calls.append(
                            {
                                "id": piece.id,
                                "type": "function",
                                "function": {"name": piece.function.name, "arguments": ""},
                            }
                        )
                    calls[-1]["function"]["arguments"] += piece.function.arguments
        else:
            message = raw.parse().choices[0].message
            self.text, calls = message.content or "", [call.model_dump() for call in message.tool_calls or ()]
        self.history.append({"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {}))
        self.waiting = [call["id"] for call in calls]

    def answer(self, result):
        self.history += [{"role": "tool", "tool_call_id": id, "content": result} for id in self.waiting]


class ResponsesAgent(ChatAgent):
    previous = openai.omit

    async def step(self):
        raw = await self.client.responses.with_raw_response.create(
            model=self.model, input=self.history, stream=self.stream, max_output_tokens=self.limit or openai.omit,
            tools=[{"type": "function", "name": "status", "parameters": SCHEMA}], previous_response_id=self.previous,
        )  # fmt: skip
        self.headers, response = raw.headers, raw.parse()
        if self.stream:
            response = [event async for event in response][-1].response
        self.text, self.waiting = (
            response.output_text,
            [item.call_id for item in response.output if item.type == "function_call"],
        )
        self.keep(response)

    def keep(self, response):
        self.history += [item.model_dump(exclude_none=True) for item in response.output]

    def answer(self, result):
        self.history += [{"type": "function_call_output", "call_id": id, "output": result} for id in self.waiting]


class StoredResponsesAgent(ResponsesAgent):
    def keep(self, response):
        self.history, self.previous = [], response.id


class MessagesAgent(ChatAgent):
    def connect(self, url, key, options):
        return anthropic.AsyncAnthropic(base_url=url, api_key=key, **options)

    async def step(self):
        request = {"model": self.model, "messages": self.history, "max_tokens": self.limit or 4000}
        request["tools"] = [{"name": "status", "input_schema": SCHEMA}]
        if self.stream:
            async with self.client.messages.stream(**request) as stream:
                self.headers, message = stream.response.headers, await stream.get_final_message()
        else:
            raw = await self.client.messages.with_raw_response.create(**request)
            self.headers, message = raw.headers, await raw.parse()
        blocks = [json.loads(block.model_dump_json(exclude_none=True)) for block in message.content]
        self.history.append({"role": "assistant", "content": blocks})
        self.text = "".join(block.get("text", "") for block in blocks)
        self.waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]

    def answer(self, result):
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in self.waiting]
        self.history.append({"role": "user", "content": results})


AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "stored": StoredResponsesAgent, "messages": MessagesAgent}


def code_of(error):
    body = error.body.get("error", error.body)
    return body["code"]
