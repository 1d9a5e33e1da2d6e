"""Records a team's requests for tests/runs/test_team_shapes.py, with filler in place of the framework's prompts."""

import json
import re
import zlib
from pathlib import Path

from tests.agents.teams.model import ANSWER, CONTEXT, TASK, Team, brief, report
from tests.support.provider import Say

SHAPES = Path(__file__).parents[2] / "runs/shapes/teams"
_OUR_WORDS = (
    TASK, ANSWER, CONTEXT, brief(r"\w+"), report(r"\w+"), r"The \w+ \w+ shelf holds \d+ boxes\.",
    r"You lead the stocktaking\.", r"You count stock in aisle \d+\.",
)  # fmt: skip
_KEPT = re.compile("(" + "|".join([r"^(?:\d+\. )?\{.*\}$", r"</?[A-Z ]+>", *_OUR_WORDS]) + ")", re.MULTILINE)


def ids_in(reply):
    """What the provider made up for a reply, in order."""
    return list(dict.fromkeys(re.findall(r"[0-9a-f]{24}", reply.decode())))


def _filler(text):
    words = f"Filler {zlib.crc32(text.encode()):08x}."
    return text if len(text.split()) < 3 else text.replace(text.strip(), words)


def _scrubbed(value):
    if isinstance(value, dict):
        return {key: _scrubbed(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_scrubbed(part) for part in value]
    if isinstance(value, str):
        return "".join(part if at % 2 else _filler(part) for at, part in enumerate(_KEPT.split(value)))
    return value


class RecordedTeam(Team):
    def follow(self, plan):
        super().follow(plan)
        self.steps, self.pending = [], {}

    def think(self, seen):
        say = super().think(seen)
        step = {"method": seen.request.method, "path": seen.request.path_qs, "body": _scrubbed(seen.body)}
        self.pending[id(seen.request)] = step | ({"text": say.text, "calls": say.calls} if isinstance(say, Say) else {})
        return say

    async def handle(self, request):
        response = await super().handle(request)
        self.steps.append(self.pending.pop(id(request)) | {"ids": ids_in(response.body)})
        return response

    def save(self, name):
        text = "".join(json.dumps(step, separators=(",", ":")) + "\n" for step in self.steps)
        for number, made in enumerate(ids_in(text.encode())):
            text = text.replace(made, f"@{number}@")
        (SHAPES / f"{name}.jsonl").write_text(text)
