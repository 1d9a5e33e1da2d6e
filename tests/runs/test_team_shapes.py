"""What real teams of agents send, replayed with no framework installed. tests/agents/test_teams.py records it."""

import json
import re

import pytest

from tests.agents.teams.model import Plan, Team
from tests.agents.teams.recording import SHAPES, ids_in
from tests.support.provider import Say
from tests.support.proxies import MODELS

TEAMS = (
    "agents_as_tools", "handoffs", "nested_handoffs", "bare_handoffs", "compaction_session", "conversations_session",
    "supervisor", "crew",
)  # fmt: skip
pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"])


@pytest.fixture
async def provider(another_provider):
    return await another_provider(Team)


@pytest.fixture
def replay(start, provider, store):
    async def run(team, policy, tokens=None):
        """Gives a proxy and the answers to the paid calls, up to the first refusal. Replicas take turns."""
        policy = policy | {"models": {"gpt-4.1": MODELS["big"]}}
        replicas = [await start(policy) for _ in range(2 if store == "redis" else 1)]
        provider.follow(Plan(tokens=tokens))
        ids, answers = {}, []
        for number, line in enumerate((SHAPES / f"{team}.jsonl").read_text().splitlines()):
            step = json.loads(re.sub(r"@\d+@", lambda found: ids.get(found[0], found[0]), line))
            if "text" in step:
                provider.script.append(Say(step["text"], step["calls"], tokens))
            proxy = replicas[number % len(replicas)]
            answer = await proxy.send(step["method"], step["path"], json=step["body"] or None)
            if answer.status != 200 or "model" in step["body"]:
                answers.append(answer)
            if answer.status != 200:
                break
            ids.update(zip(step["ids"], ids_in(answer.raw), strict=True))
        return replicas[0], answers

    return run


@pytest.mark.parametrize("team", TEAMS)
async def test_a_healthy_task_is_one_conversation_with_the_whole_bill(replay, provider, team):
    proxy, answers = await replay(team, {})
    assert {(answer.status, answer.code) for answer in answers} == {(200, None)}
    assert [answer.conversation for answer in answers] == [answers[0].conversation] * len(answers)
    (row,) = (await proxy.admin("conversations"))["conversations"]
    assert (row["status"], round(row["spent_usd"] * 1e9)) == ("finished", provider.bill)
    threads = (await proxy.admin(f"conversations/{row['id']}"))["threads"]
    assert {thread["id"] for thread in threads} == {answer.headers["x-loopfuse-thread"] for answer in answers}
    assert sum(thread["spent_usd"] for thread in threads) == pytest.approx(row["spent_usd"])


@pytest.mark.parametrize(("team", "delegates"), [("agents_as_tools", 3), ("crew", 3), ("compaction_session", 0)])
async def test_each_delegate_is_a_thread_and_compaction_is_not(replay, team, delegates):
    proxy, answers = await replay(team, {})
    main = answers[0].headers["x-loopfuse-thread"]
    threads = (await proxy.admin(f"conversations/{answers[0].conversation}"))["threads"]
    assert [thread["id"] for thread in threads if thread["kind"] == "main"] == [main]
    others = [(thread["kind"], thread["parent"], thread["steps"]) for thread in threads if thread["id"] != main]
    assert others == [("sub-agent", main, 3)] * delegates


@pytest.mark.parametrize("team", TEAMS)
async def test_the_cap_is_for_the_whole_task(replay, provider, team):
    """A worker's three replies cost $0.36, and the whole task over a dollar."""
    _, answers = await replay(team, {"conversation": {"max_usd": 0.5}}, tokens=3000)
    assert 0.25e9 < provider.bill <= 0.5e9
    assert answers[-1].code == "budget_exceeded"


async def test_a_compaction_that_would_pass_the_cap_is_not_sent(replay, provider):
    """Six replies leave about three cents, and compacting them would cost nine."""
    _, answers = await replay("compaction_session", {"conversation": {"max_usd": 0.5}}, tokens=1900)
    assert [answer.code for answer in answers] == [None] * 6 + ["budget_exceeded"]
    assert (len(provider.seen), provider.bill <= 0.5e9) == (6, True)
