"""Each guide is followed from top to bottom, in an empty folder, in front of the scripted provider."""

import asyncio
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.fleet import STUCK, Fleet, progress, word
from tests.support.provider import Say
from tests.support.proxies import command_environment, loopfuse, spawn

GUIDES = (Path(__file__).parents[1] / "docs" / "guides.md").read_text().split("\n## ")[1:]
STAND_IN = f"""#!{sys.executable}
import anthropic
anthropic.Anthropic(api_key="k").messages.create(model="big", max_tokens=9, messages=[dict(role="user", content="Hi")])
"""


class Reader:
    """Does as a guide says. `traffic` is what their agents do once a proxy is up."""

    def __init__(self, folder, provider, cleanup):
        self.folder, self.provider, self.cleanup = folder, provider, cleanup
        self.proxy, self.id, self.printed = None, "", {}
        (folder / "bin").mkdir()
        (folder / "bin" / "claude").write_text(STAND_IN)
        (folder / "bin" / "claude").chmod(0o700)
        self.variables = {
            "LOOPFUSE_UPSTREAM": provider.url, "OPENAI_API_KEY": "sk-provider", "LOOPFUSE_ADMIN_TOKEN": "",
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        }  # fmt: skip

    async def follow(self, guide, traffic):
        self.cleanup.push_async_callback(self.stop_proxy)
        for language, text in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
            if language == "yaml":
                (self.folder / "loopfuse.yaml").write_text(text)
            elif language == "python":
                code = text.replace("http://127.0.0.1:8787", self.proxy.url)
                variables = command_environment(self.folder, **self.variables)
                assert (
                    await (await asyncio.create_subprocess_exec(sys.executable, "-c", code, env=variables)).wait() == 0
                )
            else:
                for line in text.splitlines():
                    await self.type(shlex.split(line.replace(" ID", f" {self.id}"))[1:], traffic)

    async def type(self, arguments, traffic):
        if arguments[0] == "serve":
            await self.stop_proxy()
            self.proxy = await spawn(self.folder, *arguments[1:], **self.variables)
            self.id = await traffic(self.proxy)
            return
        status, out, err = await loopfuse(self.folder, *arguments, **self.variables)
        assert status == 0, err
        self.printed[arguments[0]] = out + err
        if arguments[0] == "key":
            self.variables["CHATBOT_KEY"] = re.search(r"lf-\S+", out)[0]

    async def stop_proxy(self):
        if proxy := self.proxy:
            self.proxy = None
            proxy.process.terminate()
            await asyncio.gather(proxy.process.wait(), proxy.http.close())


@pytest.fixture
def reader(tmp_path, provider, cleanup):
    return Reader(tmp_path, provider, cleanup)


async def test_capping_a_coding_agent(reader):
    async def traffic(proxy):
        return (await proxy.chat(model="gpt-6-luna")).conversation

    await reader.follow(GUIDES[0], traffic)
    assert "of $2.00 in 1 call" in reader.printed["run"]
    assert reader.id in reader.printed["ps"]
    assert "Resumed" in reader.printed["resume"]


async def test_a_chatbot_with_a_budget_for_each_customer(reader, provider, capfd):
    await reader.follow(GUIDES[1], lambda proxy: asyncio.sleep(0))
    assert provider.seen[0].headers["Authorization"] == "Bearer sk-provider"
    assert re.search(r"Müller & Söhne +\$0.0\d+ +\$50.00", reader.printed["budget"])
    assert reader.printed["report"].splitlines()[1].startswith("Müller & Söhne,gpt-6-luna,1,")
    await reader.type(["budget", "free-plan", "Müller & Söhne", "--max-usd", "0"], None)
    await reader.follow(re.search(r"```python.*?```", GUIDES[1], re.DOTALL)[0], None)
    assert capfd.readouterr().out == "You have used this month's allowance.\n"


async def test_rolling_out(reader, provider):
    endings = []

    async def traffic(proxy):
        fleet = Fleet([proxy], provider)
        for _ in range(20):
            agent = fleet.agent(f"Look into {word()}.", model="gpt-6-luna")
            assert [(await agent.step(say)).status for say in (progress(), Say("Done."))] == [200, 200]
        await fleet.agent(f"Watch job {word()}.", model="gpt-6-luna").run(STUCK, most=10)
        endings.append((await fleet.agent(f"Read {word()}.", model="gpt-6-luna").run(most=30))[-1].code)

    await reader.follow(GUIDES[2], traffic)
    assert all("WOULD STOP" in reader.printed[command] for command in ("report", "ps"))
    assert endings == [None, "step_limit"]
