"""The requests of one healthy task by each coding agent, as tests/agents/coding/recordings.py keeps them."""

import json
from collections import Counter

import pytest

from tests.agents.coding.recordings import SHAPES
from tests.agents.coding.stage import Stage
from tests.support.provider import Say
from tests.support.proxies import MODELS

WITH_SUB_AGENTS = ["claudecode", "codex", "opencode"]
SUB_AGENTS = ("alpha", "beta")


@pytest.fixture
async def provider(another_provider):
    return await another_provider(Stage)


def recording(agent):
    return [json.loads(line) for line in (SHAPES / f"{agent}.jsonl").read_text().splitlines()]


@pytest.fixture
def replay(start, provider):
    async def play(agent, tokens=None, **conversation):
        """Gives the proxy, and each request's (part, answer)."""
        calls = recording(agent)
        models = {call["body"]["model"]: MODELS["big"] for call in calls}
        proxy, answers, ids = await start({"models": models, "conversation": conversation}), [], {}
        for call in calls:
            body, made = json.dumps(call["body"]), call["reply"]["calls"]
            for recorded, issued in ids.items():
                body = body.replace(recorded, issued)
            provider.brain = Say(call["reply"]["text"], tuple(tuple(rest) for _, *rest in made), tokens)
            answer = await proxy.send("POST", call["path"], headers=call["headers"], data=body)
            if answer.status == 200 and made:
                ids |= {old[0]: new[0] for old, new in zip(made, provider.seen[-1].made, strict=True)}
            answers.append((call["part"], answer))
            await proxy.idle()
        return proxy, answers

    return play


@pytest.mark.parametrize("agent", WITH_SUB_AGENTS)
async def test_a_task_is_one_conversation_with_a_thread_for_each_agent(agent, replay, provider):
    proxy, answers = await replay(agent)
    assert {answer.status for _, answer in answers} == {200}
    [row] = (await proxy.admin("conversations"))["conversations"]
    assert (row["status"], await proxy.spent()) == ("finished", provider.bill)
    threads = {thread["id"]: thread for thread in (await proxy.admin(f"conversations/{row['id']}"))["threads"]}
    calls = Counter((part, answer.headers["x-loopfuse-thread"]) for part, answer in answers)
    [main] = [id for part, id in calls if part == "main"]
    assert threads[main]["kind"] == "main"
    assert sum(thread["kind"] == "sub-agent" for thread in threads.values()) == len(SUB_AGENTS)
    for name in SUB_AGENTS:
        [id] = [id for part, id in calls if part == name]
        assert [threads[id][key] for key in ("kind", "parent", "steps")] == ["sub-agent", main, calls[name, id]]


@pytest.mark.parametrize("agent", WITH_SUB_AGENTS)
async def test_sub_agents_share_the_cap(agent, replay, provider):
    """No thread alone would reach it."""
    _, answers = await replay(agent, tokens=2000, max_usd=0.8)
    assert (0.6e9 < provider.bill <= 0.8e9, answers[-1][1].code) == (True, "budget_exceeded")


@pytest.mark.parametrize("agent", WITH_SUB_AGENTS)
async def test_notifications_and_compaction_are_not_a_person(agent, replay):
    parts = [call["part"] for call in recording(agent) if call["part"] not in SUB_AGENTS]
    steps = len(parts[parts.index("main") :])  # a title call may come before the person's turn
    _, answers = await replay(agent, max_steps=steps - 1)
    assert [answer.code for _, answer in answers] == [None] * (len(answers) - 1) + ["step_limit"]


async def test_aiders_turns_are_a_persons_and_its_commit_messages_stay_apart(replay):
    _, answers = await replay("aider", max_steps=1)
    assert {answer.status for _, answer in answers} == {200}
    turns = {answer.conversation for part, answer in answers if part == "main"}
    commits = {answer.conversation for part, answer in answers if part != "main"}
    assert (len(turns), turns & commits) == (1, set())
