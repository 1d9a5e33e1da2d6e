"""A small ReAct agent: think, act, observe. It knows nothing of loopfuse but a base URL."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

MAX_STEPS = 50
_PEOPLE = {"lisbon": 545_000, "porto": 232_000, "braga": 193_000}


def population(city: str) -> str:
    return str(_PEOPLE.get(city.lower(), "No such city."))


def add(numbers: str) -> str:
    return f"{math.fsum(map(float, numbers.split(','))):.0f}"


def job_status(job: str) -> str:
    return f"Job {job} is still pending."


def read_page(number: str) -> str:
    first = int(number) * 20
    return " ".join(f"Order {order}: {order * 37 % 90 + 10} units." for order in range(first, first + 20))


TOOLS: dict[str, Callable[[str], str]] = {tool.__name__: tool for tool in (population, add, job_status, read_page)}
PROMPT = f"""Solve the task with these tools: {", ".join(TOOLS)}, and delegate(task) for a sub-agent.
Reply with a Thought line, then either "Action: tool(argument)" or "Final Answer: text"."""


@dataclass
class Run:
    answer: str | None = None
    error: str | None = None
    replies: list[httpx.Headers] = field(default_factory=list)


async def solve(http: httpx.AsyncClient, base_url: str, model: str, task: str) -> Run:
    run = Run()
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": task}]
    for _ in range(MAX_STEPS):
        body = {"model": model, "messages": messages, "max_tokens": 200}
        response = await http.post(f"{base_url}/chat/completions", json=body)
        if response.is_error:
            run.error = response.json()["error"]["code"]
            break
        run.replies.append(response.headers)
        thinking = response.json()["choices"][0]["message"]["content"]
        action = re.search(r"Action: (\w+)\((.*)\)", thinking)
        if not action:
            run.answer = thinking.rpartition("Final Answer:")[2].strip()
            break
        if action[1] == "delegate":
            helper = await solve(http, base_url, model, action[2])
            run.replies += helper.replies
            result = helper.answer or "The sub-agent failed."
        else:
            result = TOOLS[action[1]](action[2])
        observation = f"Observation: {result}"
        messages += [{"role": "assistant", "content": thinking}, {"role": "user", "content": observation}]
    return run
