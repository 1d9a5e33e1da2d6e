"""`loopfuse run` with a stand-in for Codex, so these need no agent installed."""

import json
import os
import sys

import pytest

from tests.agents.coding.launchers import ROOT
from tests.support.proxies import loopfuse

# As with Codex, the last override wins. Unlike Codex, it calls nobody without one.
STAND_IN = """
import json, sys, urllib.request
words = sys.argv[1:]
overrides = [value for flag, value in zip(words, words[1:]) if flag in ("-c", "--config") and "base_url=" in value]
key, _, url = overrides[-1].partition("=")
body = json.dumps({"model": "big", "input": "Hello"}).encode()
urllib.request.urlopen(urllib.request.Request(url.strip('"') + "/responses", body, {"Authorization": "Bearer sk-any"}))
print(json.dumps([key, words[-1]]))
"""
OWN_PROVIDER = 'model_provider = "own"\nmodel_providers.own.base_url = "URL"'
BUILT_IN, OWN = "openai_base_url", "model_providers.own.base_url"


@pytest.fixture
async def elsewhere(another_provider):
    """The provider that OPENAI_BASE_URL names."""
    return await another_provider()


@pytest.fixture
def run(tmp_path, provider, elsewhere):
    async def run_with(files, *arguments):
        home, program = tmp_path / "home", tmp_path / "my tools/codex"
        home.mkdir()
        program.parent.mkdir()
        program.write_text(f"#!{sys.executable}{STAND_IN}")
        program.chmod(0o700)
        files = {name: text.replace("URL", provider.url) for name, text in files.items()}
        for name, text in files.items():
            (home / name).write_text(text)
        arguments = [word.replace("URL", provider.url).replace("PROGRAM", str(program)) for word in arguments]
        result = await loopfuse(
            tmp_path, "run", "--price", "8,40", *arguments, CODEX_HOME=str(home), OPENAI_BASE_URL=elsewhere.url,
            PATH=f"{program.parent}:{os.defpath}", PYTHONPATH=str(ROOT),
        )  # fmt: skip
        assert {file.name: file.read_text() for file in home.iterdir()} == files
        return result

    return run_with


@pytest.mark.parametrize(
    ("files", "arguments", "key"),
    [
        ({}, ["--upstream", "URL", "codex"], BUILT_IN),
        ({"config.toml": 'openai_base_url = "URL/"'}, ["PROGRAM"], BUILT_IN),
        ({"config.toml": 'openai_base_url = "http://127.0.0.1:1"'}, ["--upstream", "URL", "codex"], BUILT_IN),
        ({"config.toml": OWN_PROVIDER}, ["codex", "exec"], OWN),
        ({"config.toml": "", "work.config.toml": OWN_PROVIDER}, ["codex", "--profile=work"], OWN),
        ({"config.toml": OWN_PROVIDER}, ["codex", "exec", "--ignore-user-config", "-c", f"{BUILT_IN}=URL"], BUILT_IN),
        ({}, ["codex", "-cmodel_provider=own", "--config", 'model_providers.own={base_url="URL"}'], OWN),
        ({"config.toml": OWN_PROVIDER}, ["--upstream", "URL", "sh", "-c", 'codex exec "$0"'], OWN),
    ],
)
async def test_codex_calls_its_provider_through_the_proxy(files, arguments, key, run, provider, elsewhere):
    status, out, err = await run(files, *arguments, "it's a task")
    assert (status, json.loads(out), len(provider.seen), elsewhere.seen) == (0, [key, "it's a task"], 1, [])
    assert "in 1 call" in err


async def test_a_script_starts_codex_under_the_innermost_run(run, elsewhere):
    inner = [sys.executable, "-m", "proxy", "run", "--price", "8,40", "sh", "-c", "codex task"]
    status, _, err = await run({}, *inner)
    assert (status, len(elsewhere.seen), err.count("in 1 call")) == (0, 1, 2)


@pytest.mark.parametrize(
    ("settings", "command", "advice"),
    [
        (OWN_PROVIDER, ["sh", "-c", "codex task"], "as --upstream"),
        ('model_provider = "ollama"', ["codex"], "under model_providers"),
        ("", ["codex", "--oss"], "under model_providers"),
        ('openai_base_url = "nowhere"', ["codex"], "Codex's base URL"),
        ("not toml", ["codex"], "config.toml"),
    ],
)
async def test_codex_is_not_started_unguarded_or_sent_to_another_provider(
    settings, command, advice, run, provider, elsewhere
):
    status, out, err = await run({"config.toml": settings}, *command)
    assert (status, out, provider.seen, elsewhere.seen) == (1, "", [], [])
    assert advice in err
    assert "Traceback" not in err
