"""Keeps the shapes of an agent's requests for tests/runs: `UPDATE_SHAPES=1 make test-agents`.

Headers, roles, block types, ids and markup stay. Of the agent's own prose only the phrases that tell a harness's turn
from a person's stay; the rest becomes filler, which is equal where the prose was equal.
"""

import json
import os
import re
import zlib

from tests.agents.coding.launchers import ROOT

SHAPES = ROOT / "tests/runs/shapes/coding"
PHRASES = (
    "CRITICAL: Respond with TEXT ONLY.", "This session is being continued from a previous conversation",
    "[SYSTEM NOTIFICATION - NOT USER INPUT]", "Generate a title for this conversation:", "What did we do so far?",
    "Here is the conversation so far:", "x-anthropic-billing-header:",
    "cc_is_subagent=true", "Async agent launched successfully.", "I committed the changes with git hash",
    "I have *added these files to the chat*", "USER:", "ASSISTANT:", "# Diffs:", "Ok.",
    "You are a title generator.", "create a detailed summary of the conversation so far",
    "Continue if you have next steps, or stop and ask for clarification if you are unsure how to proceed.",
)  # fmt: skip
MARKUP = r"</?(?:system-reminder|task[\w-]*|tool-use-id|result|environment_context|conversation)\b[^<>]*>"
IDS = r"call_[0-9a-f]{24}|agentId: \w+|\ba[0-9a-f]{16}\b|Message Type: \w+"
PROSE = ("text", "content", "output")
NOT_HEADERS = re.compile("host|accept.*|connection|content-.*|authorization|x-api-key|x-stainless-.*|.*-beta.*", re.I)
ABOUT_A_TURN = ("session_id", "thread_id", "agent_name", "turn_id", "root_turn_id", "request_kind")


def record(stage):
    if not os.environ.get("UPDATE_SHAPES"):
        return
    calls = [seen for seen in stage.seen if hasattr(seen, "say")]
    ours = {text.strip() for seen in calls for text in (seen.say.text, *stage.agent.task.splitlines()) if text}
    arguments = [json.loads(text) for seen in calls for _, text in seen.say.calls if text.startswith("{")]
    ours |= {named[key] for named in arguments for key in named.keys() & {"command", "prompt", "message"}}
    kept = re.compile(f"({'|'.join([*map(re.escape, sorted({*ours, *PHRASES}, reverse=True)), MARKUP, IDS])})")
    lines = [
        {
            "part": seen.part,
            "path": seen.request.path_qs,
            "headers": {
                name.lower(): _shape(value, name, kept)
                for name, value in seen.headers.items()
                if not NOT_HEADERS.fullmatch(name)
            },
            "body": _shape(seen.body, "", kept),
            "reply": {"text": seen.say.text, "calls": seen.made},
        }
        for seen in calls
    ]
    SHAPES.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (SHAPES / f"{type(stage.agent).__name__.lower()}.jsonl").write_text(text)


def _shape(value, key, kept):
    if key == "tools":
        return [_tool(tool) for tool in value[:3]]
    if key == "x-codex-turn-metadata":
        return json.dumps({name: json.loads(value).get(name) for name in ABOUT_A_TURN})
    if key == "internal_chat_message_metadata_passthrough":
        return {name: value[name] for name in value.keys() & {"content_item_kinds"}}
    if key.lower() == "user-agent":
        return value.split()[0]
    if isinstance(value, dict):
        return {name: _shape(inner, name, kept) for name, inner in value.items()}
    if isinstance(value, list):
        return [_shape(inner, key, kept) for inner in value]
    if isinstance(value, str) and key in PROSE:
        return "".join(piece if at % 2 else _filler(piece) for at, piece in enumerate(kept.split(value)))
    return value


def _tool(tool):
    empty = {name: {"type": "object"} for name in ("input_schema", "parameters") if name in tool}
    inner = {"tools": [_tool(inner) for inner in tool["tools"][:1]]} if "tools" in tool else {}
    return {name: tool[name] for name in ("type", "name") if name in tool} | empty | inner


def _filler(prose):
    if not prose.strip():
        return prose
    word = f"{zlib.crc32(prose.encode()):08x}".translate(str.maketrans("0123456789", "ghijklmnop"))
    first, last = (edge * (not edge.isalnum()) for edge in (prose[0], prose[-1]))
    return f"{first}filler {word}{last}"
