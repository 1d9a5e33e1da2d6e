"""A last answer, in the form that ends this agent's run."""

import json
import secrets

from proxy.apis.request import Request
from proxy.core.chat import Reply, ToolCall
from proxy.core.json import as_dict, encode
from proxy.runs.steps import ACTION, OBSERVATION, THOUGHT

LAST_CALL_NOTE = (
    "You can't use tools or take further steps. From what you already have, give your final answer now, "
    "in plain text, and say what is still unknown."
)
_FINAL_TOOL = "final_answer"
_FINAL_LABEL = "Final Answer:"


def can_answer(request: Request) -> bool:
    """Not where the caller will parse the reply as a type, or insists on a tool that we can't fill in."""
    return not request.structured and (not request.tool_required or _FINAL_TOOL in request.tools)


def plain_answer(reply: Reply) -> str:
    """The answer inside whatever format the model used. Empty if it went on acting instead."""
    text = reply.text
    if _FINAL_LABEL in text:
        return text.rpartition(_FINAL_LABEL)[2].strip()
    if reply.calls or ACTION.search(text) or OBSERVATION.search(text) or "<code>" in text:
        return ""
    return text.strip()


def in_agents_format(request: Request, answer: str) -> Reply:
    if _FINAL_TOOL in request.tools:
        name = next(iter(as_dict(as_dict(request.tools[_FINAL_TOOL]).get("properties"))), "answer")
        return Reply("", (ToolCall(f"call_{secrets.token_hex(12)}", _FINAL_TOOL, encode({name: answer}).decode()),))
    if request.tools:
        return Reply(answer)
    own = "\n".join(turn.text for turn in request.turns if turn.role == "assistant")
    prompt = "\n".join(turn.text for turn in request.turns[:2] if turn.role != "assistant")
    thought = "Thought: I must stop here and answer with what I have."
    if "<code>" in own or f"{_FINAL_TOOL}(" in prompt:
        opening, closing = ("<code>", "</code>") if "<code>" in own + prompt else ("```py", "```")
        literal = json.dumps(answer, ensure_ascii=False).replace("<", "\\u003c").replace("`", "\\u0060")
        return Reply(f"{thought}\n{opening}\n{_FINAL_TOOL}({literal})\n{closing}")
    if "Finish[" in prompt or (_FINAL_LABEL not in prompt and _acts_in_brackets(own)):
        return Reply(f"{thought}\nAction: Finish[{' '.join(answer.split())}]")
    if _FINAL_LABEL in prompt or ACTION.search(own or prompt) or THOUGHT.search(own):
        return Reply(f"{thought}\n{_FINAL_LABEL} {answer}")
    return Reply(answer)


def _acts_in_brackets(text: str) -> bool:
    label = ACTION.search(text)
    return label is not None and text[label.end() :].partition("\n")[0].rstrip().endswith("]")
