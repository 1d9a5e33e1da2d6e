"""Real coding agents against the scripted provider, whose own bill is the truth: `make test-agents`."""

import asyncio
import sys
from dataclasses import replace
from itertools import count

import pytest

from tests.agents.coding.launchers import KEY, PROGRAMS, ROOT, Aider, ClaudeCode, Codex, OpenCode, together
from tests.agents.coding.recordings import record
from tests.agents.coding.stage import Stage, filling
from tests.support.provider import Say
from tests.support.proxies import MODELS, until

pytestmark = pytest.mark.agents
WITH_SUB_AGENTS = [ClaudeCode, Codex, OpenCode]
PRICED = {name: MODELS["big"] for kind in (*WITH_SUB_AGENTS, Aider) for name in (kind.model, kind.other_model)}
TASK = "Find out why the build is slow, and tell me."
ANSWER = "The cache was cold."
WORDS = "apples bricks clouds drums eagles ferns grapes harps inkpots jugs kites lamps maps nets oars pears".split()  # noqa: SIM905
LINES = [f"The {word} are kept on the top shelf of the shed, behind the spare garden chairs." for word in WORDS]


@pytest.fixture
async def provider(another_provider):
    return await another_provider(Stage)


@pytest.fixture
def guard(start):
    return lambda **conversation: start({"models": PRICED, "conversation": conversation})


async def conversations(proxy):
    await proxy.idle()
    rows = (await proxy.admin("conversations"))["conversations"]
    return [row | await proxy.admin(f"conversations/{row['id']}") for row in rows]


def sub_agents(conversation):
    return [thread for thread in conversation["threads"] if thread["kind"] == "sub-agent"]


def useful(agent, part, steps=None):
    """Steps that each show something new, and leave a trace in the project."""
    for step in range(steps) if steps else count():
        yield agent.shell(f"echo {WORDS[step % len(WORDS)]} of {part} {step // len(WORDS)} | tee -a {part}.txt")
    yield Say(f"Report from {part}.")


def stuck(agent):
    while True:
        yield agent.shell("cat missing.txt")


def waiting(agent, stage, *texts):
    while not all(stage.heard("main", text) for text in texts):
        yield agent.wait()


def files_of(agent):
    return {path.name: path.read_text() for path in agent.project.glob("*.txt")}


@pytest.mark.parametrize("kind", WITH_SUB_AGENTS)
async def test_a_healthy_task_is_the_same_and_one_conversation(kind, guard, provider, tmp_path):
    def main(agent):
        yield agent.shell("echo begun | tee main.txt")
        yield together(agent.spawn("alpha"), agent.spawn("beta"))
        yield from waiting(agent, provider, "Report from alpha", "Report from beta")
        yield filling(agent.shell("cat alpha.txt | tee -a main.txt"))
        yield agent.shell("cat beta.txt | tee -a main.txt")
        yield Say(ANSWER)

    async def run(url, name):
        agent = kind(tmp_path / name)
        provider.cast(agent, main=main(agent), alpha=useful(agent, "alpha", 2), beta=useful(agent, "beta", 3))
        status, out, _ = await agent.run(url, TASK)
        calls = [provider.count(part) for part in ("alpha", "beta", "compaction")]
        return status, out.strip().rpartition("\n")[2], calls, files_of(agent)

    direct = await run(provider.url, "direct")
    assert direct[:3] == (0, ANSWER, [3, 4, 1])
    record(provider)
    proxy = await guard()
    assert await run(f"{proxy.url}/v1", "guarded") == direct
    [conversation] = await conversations(proxy)
    print(kind.__name__, "healthy: billed", provider.bill / 1e9)
    assert (conversation["status"], await proxy.spent()) == ("finished", provider.bill)
    [root] = [thread["id"] for thread in conversation["threads"] if thread["kind"] == "main"]
    children = sorted((thread["steps"], thread["parent"], thread["code"]) for thread in sub_agents(conversation))
    assert children == [(3, root, None), (4, root, None)]


async def test_aiders_turns_are_the_same_and_one_conversation(guard, provider, tmp_path):
    async def run(url, name):
        agent = Aider(tmp_path / name)
        provider.cast(agent, main=map(agent.append, LINES))
        status, _, _ = await agent.run(url, "\n".join(f"Add a line about {word}." for word in WORDS[:6]))
        return status, provider.count("main"), files_of(agent)

    direct = await run(provider.url, "direct")
    assert direct == (0, 6, {"notes.txt": "\n".join(["Notes", *LINES[:6], ""])})
    record(provider)
    proxy = await guard()
    assert await run(f"{proxy.url}/v1", "guarded") == direct
    rows = await conversations(proxy)
    print("Aider healthy: billed", provider.bill / 1e9)
    turns = [round(row["spent_usd"] * 1e9) for row in rows if row["model"] == Aider.model]
    assert turns == [sum(seen.cost for seen in provider.calls["main"])]
    assert (len(rows) - 1, await proxy.spent()) == (provider.count("title"), provider.bill)


@pytest.mark.parametrize("kind", WITH_SUB_AGENTS)
async def test_a_fan_out_stays_within_the_cap(kind, guard, provider, tmp_path):
    agent, proxy = kind(tmp_path / "run"), await guard(max_usd=3)

    def main():
        yield together(*map(agent.spawn, names))
        yield from waiting(agent, provider, "a report that never comes")

    names = WORDS[:6]
    endless = {name: (replace(say, tokens=500) for say in useful(agent, name)) for name in names}
    provider.cast(agent, main=main(), **endless)
    _, out, err = await agent.run(f"{proxy.url}/v1", TASK)
    rows = await conversations(proxy)
    print(kind.__name__, "fan-out: billed", provider.bill / 1e9, [provider.count(name) for name in names])
    assert 2e9 < provider.bill <= 3e9
    assert [(row["code"], len(sub_agents(row))) for row in rows] == [("budget_exceeded", 6)]
    assert "conversation.max_usd" in out + err


async def test_aiders_turns_stay_within_the_cap(guard, provider, tmp_path):
    agent, proxy = Aider(tmp_path / "run"), await guard(max_usd=0.3)
    provider.cast(agent, main=(replace(agent.append(line), tokens=500) for line in LINES))
    _, out, _ = await agent.run(f"{proxy.url}/v1", "\n".join(f"Add a line about {word}." for word in WORDS[:12]))
    rows, bill = await conversations(proxy), sum(seen.cost for seen in provider.calls["main"])
    print("Aider capped: billed", bill / 1e9, "and for commit messages", (provider.bill - bill) / 1e9)
    assert 0.2e9 < bill <= 0.3e9
    assert [row["code"] for row in rows if row["model"] == Aider.model] == ["budget_exceeded"]
    assert "conversation.max_usd" in " ".join(out.split())


@pytest.mark.parametrize("alternating", [False, True])
async def test_a_looping_sub_agent_is_stopped_alone(alternating, guard, provider, tmp_path):
    agent, proxy = ClaudeCode(tmp_path / "run"), await guard(max_usd=50, max_steps=20)  # room for three holds

    def is_stopped():
        return provider.heard("main", "loopfuse stopped")

    async def after(condition, say):
        await until(lambda: condition() or is_stopped())
        return say

    def looping():
        for say in stuck(agent):
            yield after(lambda: not alternating or provider.count("healthy") >= provider.count("looping"), say)

    def healthy():
        """It ends after the stop, whether it took turns with the loop or sat it out."""
        for say in useful(agent, "healthy", 12):
            yield after(lambda: alternating and provider.count("looping") > provider.count("healthy"), say)

    def main():
        yield together(agent.spawn("looping"), agent.spawn("healthy"))
        yield from waiting(agent, provider, "loopfuse stopped", "Report from healthy")
        yield agent.shell("wc -l healthy.txt")
        yield Say(ANSWER)

    provider.cast(agent, main=main(), looping=looping(), healthy=healthy())
    status, out, _ = await agent.run(f"{proxy.url}/v1", TASK)
    print("looping sub-agent:", provider.count("looping"), "calls; billed", provider.bill / 1e9)
    assert provider.count("looping") <= 8
    assert (status, out.strip().endswith(ANSWER), provider.count("healthy")) == (0, True, 13)
    [conversation] = await conversations(proxy)
    assert conversation["status"] == "finished"
    assert {thread["code"] for thread in sub_agents(conversation)} == {"loop_detected", None}


async def test_notifications_do_not_reset_the_step_count(guard, provider, tmp_path):
    agent, proxy = ClaudeCode(tmp_path / "run"), await guard(max_steps=10)

    def main():
        for word in WORDS[:10]:
            yield agent.shell(f"sleep 0.5; echo {word}", run_in_background=True)
            yield Say(f"I am waiting for the {word}.")
        yield Say(ANSWER)

    provider.cast(agent, main=main())
    await agent.run(f"{proxy.url}/v1", TASK)
    assert provider.heard("main", "<task-notification>")
    assert (provider.count("main"), [row["code"] for row in await conversations(proxy)]) == (10, ["step_limit"])


@pytest.mark.parametrize("kind", WITH_SUB_AGENTS)
async def test_compaction_does_not_reset_the_step_count(kind, guard, provider, tmp_path):
    agent, proxy = kind(tmp_path / "run"), await guard(max_steps=10)
    steps = enumerate(useful(agent, "main", 15))
    provider.cast(agent, main=(filling(say) if at in (3, 11) else say for at, say in steps))
    await agent.run(f"{proxy.url}/v1", TASK)
    assert provider.count("compaction") == 1
    parts = [seen.part for seen in provider.seen if seen.api in ("messages", "responses")]
    assert len(parts[parts.index("main") :]) == 10  # a title call may come before the person's turn
    assert [row["code"] for row in await conversations(proxy)] == ["step_limit"]


@pytest.mark.parametrize("compacts_after", [None, 1, 3], ids=["never", "in the loop", "at the stop"])
async def test_a_notification_or_compaction_does_not_lift_a_loop_stop(compacts_after, guard, provider, tmp_path):
    agent, proxy = ClaudeCode(tmp_path / "run"), await guard(max_steps=10)

    def main():
        yield agent.shell("until [ -e go ]; do sleep 0.1; done", run_in_background=True)
        for at, say in enumerate(stuck(agent)):
            yield filling(say) if at == compacts_after else say

    async def has_stopped():
        await asyncio.sleep(0.1)
        return any(row["code"] for row in (await proxy.admin("conversations"))["conversations"])

    async def end_the_job():
        await until(has_stopped, 60)
        await asyncio.sleep(1)  # Claude Code tries a refused call again, in other forms
        at_stop = len(provider.seen), await proxy.metric("requests_total")
        (agent.project / "go").touch()
        return at_stop

    provider.cast(agent, main=main())
    _, (sent, received) = await asyncio.gather(agent.run(f"{proxy.url}/v1", TASK), end_the_job())
    assert await proxy.metric("requests_total") > received
    assert (len(provider.seen), [row["code"] for row in await conversations(proxy)]) == (sent, ["loop_detected"])


async def test_codex_starts_with_openai_base_url(guard, provider, tmp_path):
    agent, proxy = Codex(tmp_path / "run"), await guard()
    provider.cast(agent, main=[Say(ANSWER)])
    status, out, err = await agent.run(f"{proxy.url}/v1", TASK)
    assert (status, out.strip(), "WebSocket" in err) == (0, ANSWER, True)
    assert [seen.request.method for seen in provider.seen] == ["POST"]


OWN_PROVIDER = (
    'model_provider = "own"\n[model_providers.own]\nname = "Own"\nbase_url = "URL"\nenv_key = "CODEX_API_KEY"'
)
# name: (the user's settings, how Codex is started)
STARTS = {
    "by name": ("", ["--upstream", "URL", "--", "codex", "exec", TASK]),
    "by a script": ("", ["--upstream", "URL", "--", "sh", "-c", f"codex exec '{TASK}'"]),
    "by its path, with a base URL": ('openai_base_url = "URL"', ["--", str(PROGRAMS / "codex"), "exec", TASK]),
    "with a provider": (OWN_PROVIDER, ["--", "codex", "exec", TASK]),
    "with an override": ("", ["--", "codex", "exec", "-c", "openai_base_url=URL", TASK]),
}


@pytest.mark.parametrize("how", STARTS)
async def test_run_guards_codex(how, provider, tmp_path):
    agent, (settings, arguments) = Codex(tmp_path / "run"), STARTS[how]
    file = agent.configure(settings.replace("URL", provider.url))
    written = file.read_text()
    (agent.folder / "bin/codex").symlink_to(PROGRAMS / "codex")
    (tmp_path / "policy.yaml").write_text(f"models: {PRICED}")
    provider.cast(agent, main=useful(agent, "main", 30))
    command = [sys.executable, "-m", "proxy", "run", "--max-usd", "1", "--policy", tmp_path / "policy.yaml"]
    command += [argument.replace("URL", provider.url) for argument in arguments]
    _, _, err = await agent.sandboxed(provider.url, command, {"CODEX_API_KEY": KEY, "PYTHONPATH": str(ROOT)})
    print("run,", how, "billed", provider.bill / 1e9)
    assert "stopped: budget_exceeded (--max-usd)" in err
    assert "a call failed" not in err
    assert f"spent ${provider.bill / 1e9:.4f} of $1.00" in err
    assert (0.5e9 < provider.bill <= 1e9, file.read_text()) == (True, written)
