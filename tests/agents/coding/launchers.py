"""How to start each coding agent in the sandbox, and how a model speaks to it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from tests.agents import sandbox
from tests.support.provider import Say, call

ROOT = Path(__file__).parents[3]
PROGRAMS = Path(__file__).parent / "node_modules/.bin"
KEY = "sk-dummy-key"
COMPACT_AT = 32_000  # tokens in one call; each agent's own prompt is under half of this


def task_of(part):
    return f"Your share of the work is [{part}]. Look into it, and report what you find."


def part_named_in(seen):
    return re.search(r"Your share of the work is \[(\w+)\]", json.dumps(seen.body["messages"][0]))[1]


def together(*says):
    return Say("", tuple(made for say in says for made in say.calls))


class Agent:
    """One run of an agent, in a new `folder`.

    A subclass gives `launch`, which is its command and environment, and `part`, which says who made a request:
    "main", "title", "compaction" or a sub-agent's name. `shell`, `spawn` and `wait` are a model's replies.
    """

    def __init__(self, folder):
        self.folder, self.home, self.project = folder, folder / "home", folder / "project"
        for name in ("home", "project", "tmp", "bin"):
            (folder / name).mkdir(parents=True)
        (folder / "bin/node").symlink_to(shutil.which("node"))
        (self.home / ".gitconfig").write_text("[user]\nname = Tester\nemail = tester@example.com\n")
        subprocess.run(["git", "init", "-q", self.project], check=True, env={"HOME": str(self.home)})

    async def run(self, url, task):
        """Gives (exit status, stdout, stderr). `url` is the proxy's or the provider's, with its `/v1`."""
        self.task = task
        return await self.sandboxed(url, *self.launch(url, task))

    async def sandboxed(self, url, command, environment):
        path = f"{self.folder}/bin:/usr/sbin:/usr/bin:/bin"
        variables = {"DO_NOT_TRACK": "1", "TMPDIR": str(self.folder / "tmp"), "PATH": path} | environment
        return await sandbox.run(["env", "-C", self.project, *command], [url], self.folder, variables, 120)

    def wait(self):
        """Until a sub-agent reports."""
        return Say("I am waiting for the reports.")


class ClaudeCode(Agent):
    model, other_model = "claude-opus-5-6", "claude-opus-5-5"

    def launch(self, url, task):
        environment = {
            "ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ANTHROPIC_API_KEY": KEY,
            "DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1", "DISABLE_ERROR_REPORTING": "1",
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "100000", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "40",
        }  # fmt: skip
        allowed = ["--permission-mode", "default", "--allowedTools", "Bash,Agent"]
        return [PROGRAMS / "claude", "-p", task, "--model", self.model, *allowed], environment

    def part(self, seen):
        if not seen.body.get("tools"):
            return "title"
        if "create a detailed summary" in json.dumps(seen.body["messages"][-2:]):
            return "compaction"
        return part_named_in(seen) if "x-claude-code-agent-id" in seen.headers else "main"

    def shell(self, command, **options):
        return call("Bash", command=command, **options)

    def spawn(self, part):
        return call("Agent", description=f"Look into {part}", prompt=task_of(part), subagent_type="general-purpose")


class Codex(Agent):
    model = other_model = "gpt-6.3-astra"

    def configure(self, settings=""):
        file = self.home / ".codex/config.toml"
        file.parent.mkdir()
        file.write_text(f"""
model = "{self.model}"
model_auto_compact_token_limit = {COMPACT_AT}
sandbox_mode = "danger-full-access"  # it is in ours
approval_policy = "never"
projects."{self.project}".trust_level = "trusted"
agents.max_threads = 8
check_for_update_on_startup = false
analytics.enabled = false
{settings}
""")
        return file

    def launch(self, url, task):
        self.configure(f'openai_base_url = "{url}"')
        return [PROGRAMS / "codex", "exec", task], {"CODEX_API_KEY": KEY}

    def part(self, seen):
        about = json.loads(seen.headers["x-codex-turn-metadata"])
        if about["request_kind"] == "compaction":
            return "compaction"
        return about["agent_name"].removeprefix("/root").strip("/") or "main"

    def shell(self, command):
        return Say("", (("exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))"),))

    def spawn(self, part):
        return call("collaboration.spawn_agent", task_name=part, message=task_of(part), fork_turns="none")

    def wait(self):
        return call("collaboration.wait_agent", timeout_ms=10_000)


class OpenCode(Agent):
    model, other_model = "claude-opus-5-5", "claude-haiku-5-5"

    def launch(self, url, task):
        limit = {"context": COMPACT_AT + 32_000, "output": 32_000}
        settings = {"share": "disabled", "provider": {"anthropic": {"models": {self.model: {"limit": limit}}}}}
        environment = {
            "ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY, "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
            "OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        }  # fmt: skip
        return [PROGRAMS / "opencode", "run", "--model", f"anthropic/{self.model}", task], environment

    def part(self, seen):
        if not seen.body.get("tools"):
            return "compaction" if seen.body["model"] == self.model else "title"
        return part_named_in(seen) if "x-parent-session-id" in seen.headers else "main"

    def shell(self, command):
        return call("bash", command=command)

    def spawn(self, part):
        return call("task", description=f"Look into {part}", prompt=task_of(part), subagent_type="general")


class Aider(Agent):
    """It has no tools. Each line of its task is a person's turn, and a reply edits `notes.txt`."""

    model, other_model = "gpt-4.1", "gpt-4.1-mini"

    def launch(self, url, task):
        (self.folder / "turns").write_text(task + "\n")
        (self.project / "notes.txt").write_text("Notes\n")
        environment = {"OPENAI_API_BASE": url, "OPENAI_API_KEY": KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        command = [
            ROOT / ".venv-aider/bin/aider", "--model", self.model, "--yes-always", "--no-analytics", "--no-pretty",
            "--no-check-update", "--no-show-release-notes", "--no-fancy-input", "--no-gitignore", "notes.txt",
        ]  # fmt: skip
        return ["sh", "-c", 'exec "$@" < ../turns', "sh", *command], environment

    def part(self, seen):
        return "main" if seen.body["model"] == self.model else "title"  # a smaller model writes commit messages

    def append(self, line):
        return Say(f"I will add it.\n\nnotes.txt\n```\n<<<<<<< SEARCH\n=======\n{line}\n>>>>>>> REPLACE\n```\n")
