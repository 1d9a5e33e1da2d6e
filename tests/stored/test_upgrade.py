"""The first release, installed from git history, starts some runs. Today's code carries them on."""

import asyncio
import io
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from tests.support import proxies
from tests.support.histories import REACT, native, play, react
from tests.support.provider import Say, call
from tests.support.proxies import until, user

RELEASE = "2712764"
POLICY = "conversation: {max_usd: 0.45, max_steps: 6}"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's git history does not have commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source", filter="data")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", folder / "installed"]
    subprocess.run([sys.executable, "-m", *install, folder / "source"], check=True, capture_output=True)
    return str(folder / "installed")


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_runs_that_the_first_release_began_go_on(release, serve, provider, request, store, tmp_path):
    ledger = ("--ledger", request.getfixturevalue("redis_server").url if store == "redis" else "ledger.db")
    old = await serve(POLICY, *ledger, PYTHONPATH=release)
    await old.chat(id="halted")
    where = [sys.executable, "-c", "import proxy; print(proxy.__file__)"]
    environment = proxies.command_environment(tmp_path, PYTHONPATH=release)
    assert subprocess.check_output(where, cwd=tmp_path, env=environment, text=True).startswith(release)
    (halted,) = (await old.admin("conversations"))["conversations"]
    await old.admin(f"conversations/{halted['id']}/stop", {})

    provider.brain = lambda seen: call("status", job=str(len(provider.seen)))
    counting = await play(old, native, "item {}".format, 4, [user("Count.")])
    # At a token a byte, this prompt no longer fits in what its first two steps leave.
    large = await play(old, native, "page {}".format, 2, [user("word " * 8000)], max_tokens=300)
    provider.brain = REACT(42)
    looping = await play(old, react, lambda step: "pending", 4, [user("Watch job 42.")])
    provider.brain = Say()
    stored = (await old.send("POST", "/v1/responses", json={"model": "big", "input": "Hi"})).json["id"]
    old.process.terminate()
    await old.process.wait()

    new = await serve(POLICY, *ledger)
    assert await new.spent() == provider.bill
    assert (await new.chat(id="halted")).code == "stopped_by_operator"
    assert (
        await new.send("POST", "/v1/responses", json={"model": "big", "previous_response_id": stored})
    ).status == 200
    provider.brain = lambda seen: call("status", job=str(len(provider.seen)))
    for began, keep, result, codes in (
        (large, native, "page {}".format, [None]),
        (counting, native, "thing {}".format, [None, None, "step_limit"]),
        (looping, react, lambda step: "pending", [None, "loop_detected"]),
    ):
        provider.brain = REACT(42) if keep is react else provider.brain
        answers = await play(new, keep, result, len(codes), began[-1].history, max_tokens=300)
        assert [(each.conversation, each.code) for each in answers] == [(began[0].conversation, code) for code in codes]
    assert len((await new.admin(f"conversations/{counting[0].conversation}"))["calls"]) == 7
    assert round(await new.metric("budget_spent_usd") * 1e9) == await new.spent() == provider.bill


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_a_call_that_the_first_release_left_open_is_charged(
    release, serve, start, provider, request, store, clock
):
    ledger = ("--ledger", request.getfixturevalue("redis_server").url if store == "redis" else "ledger.db")
    old = await serve(POLICY, *ledger, PYTHONPATH=release)
    provider.go.clear()
    open_call = asyncio.gather(old.chat(max_tokens=1000), return_exceptions=True)
    await until(lambda: provider.open)
    held = round(await old.metric("held_usd") * 1e9)
    old.process.kill()
    await asyncio.gather(old.process.wait(), open_call)
    clock.time = time.time() + 60 - proxies.NOON
    new = await start(POLICY)
    assert await new.spent() == held > 1000 * 40_000
