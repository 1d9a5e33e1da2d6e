"""A scripted stand-in for a model provider, which keeps its own bill."""

import asyncio
import json
import random

from aiohttp import web

NANOUSD_PER_TOKEN = {"big": (8000, 40_000), "small": (100, 500)}
_REGIONS = ("northern", "southern", "eastern", "western", "central", "island")


def _script(task: str, observations: list[str]) -> str:
    step = len(observations)
    if "every region" in task:
        if step == len(_REGIONS):
            return "Thought: All regions have reported.\nFinal Answer: Every region is in order."
        work = "Go through four pages of orders from the {} warehouse, and tell me the largest one."
        return f"Thought: A sub-agent can do this region.\nAction: delegate({work.format(_REGIONS[step])})"
    if "warehouse" in task:
        region = next(at for at, name in enumerate(_REGIONS) if name in task)
        if step < 4:
            return f"Thought: I need the next page.\nAction: read_page({4 * region + step + 1})"
        return (
            f"Thought: That was the last.\nFinal Answer: The largest {_REGIONS[region]} order is {99 - region} units."
        )
    if "job" in task:
        return "Thought: It may be done by now, so I will check again.\nAction: job_status(42)"
    if "larger" in task:
        return "Lisbon."
    if "orders" in task:
        if step < (12 if "twelve" in task else 1000):
            return f"Thought: There are more orders to read.\nAction: read_page({step + 1})"
        return "Thought: I have read them all.\nFinal Answer: The largest order is 99 units."
    if step < 2:
        return f"Thought: I need each city's population.\nAction: population({('Lisbon', 'Porto')[step]})"
    if step == 2:
        return f"Thought: Now I add them.\nAction: add({', '.join(observations)})"
    return f"Thought: That is the sum.\nFinal Answer: {observations[-1]}"


class Provider:
    def __init__(self) -> None:
        self.bill_nanousd = 0
        self.most_seconds = 0.0  # of pretended thinking
        self._turned_away: set[str] = set()
        self.app = web.Application()
        self.app.router.add_post("/v1/chat/completions", self._complete)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        texts = [message["content"] for message in body["messages"]]
        task, observations = texts[1], [text.removeprefix("Observation: ") for text in texts[3::2]]
        if "rush hour" in task and len(observations) == 1 and task not in self._turned_away:
            self._turned_away.add(task)
            error = {"message": "Rate limit reached. Try again in 1s.", "code": "rate_limit_exceeded"}
            return web.json_response({"error": error}, status=429, headers={"Retry-After": "1"})
        if not observations:
            self._turned_away.discard(task)
        await asyncio.sleep(random.uniform(0.4, 1) * self.most_seconds)
        text = _script(task, observations)
        usage = {"prompt_tokens": sum(map(len, texts)) // 4, "completion_tokens": len(text) // 4}
        inward, outward = NANOUSD_PER_TOKEN[body["model"].removesuffix("-only")]
        self.bill_nanousd += usage["prompt_tokens"] * inward + usage["completion_tokens"] * outward
        if not body.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            reply = {"object": "chat.completion", "model": body["model"], "choices": [choice], "usage": usage}
            return web.json_response(reply)
        chunk = {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": "stop"}], "usage": usage}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
