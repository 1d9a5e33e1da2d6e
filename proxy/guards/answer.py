"""A last answer, in the form that ends this agent's run."""

import json
import secrets

from proxy.apis.body import as_dict, encode
from proxy.apis.view import Reply, ToolCall, View
from proxy.conversation.steps import ACTION, OBSERVATION, THOUGHT

LAST_CALL_NOTE = (
    "You can't use tools or take further steps. From what you already have, give your final answer now, "
    "in plain text, and say what is still unknown."
)
_FINAL_TOOL = "final_answer"
_FINAL_LABEL = "Final Answer:"


def can_answer(view: View) -> bool:
    """Not where the caller will parse the reply as a type, or insists on a tool that we can't fill in."""
    return not view.structured and (not view.tool_required or _FINAL_TOOL in view.tools)


def plain_answer(reply: Reply) -> str:
    """The answer inside whatever format the model used. Empty if it went on acting instead."""
    text = reply.text
    if _FINAL_LABEL in text:
        return text.rpartition(_FINAL_LABEL)[2].strip()
    if reply.calls or ACTION.search(text) or OBSERVATION.search(text) or "<code>" in text:
        return ""
    return text.strip()


def in_agents_format(view: View, answer: str) -> tuple[str, ToolCall | None]:
    if _FINAL_TOOL in view.tools:
        name = next(iter(as_dict(as_dict(view.tools[_FINAL_TOOL]).get("properties"))), "answer")
        return "", ToolCall(f"call_{secrets.token_hex(12)}", _FINAL_TOOL, encode({name: answer}).decode())
    if view.tools:
        return answer, None
    own = "\n".join(turn.text for turn in view.turns if turn.role == "assistant")
    prompt = "\n".join(turn.text for turn in view.turns[:2] if turn.role != "assistant")
    thought = "Thought: I must stop here and answer with what I have."
    if "<code>" in own or f"{_FINAL_TOOL}(" in prompt:
        opening, closing = ("<code>", "</code>") if "<code>" in own + prompt else ("```py", "```")
        literal = json.dumps(answer, ensure_ascii=False).replace("<", "\\u003c").replace("`", "\\u0060")
        return f"{thought}\n{opening}\n{_FINAL_TOOL}({literal})\n{closing}", None
    if "Finish[" in prompt or (_FINAL_LABEL not in prompt and _acts_in_brackets(own)):
        return f"{thought}\nAction: Finish[{' '.join(answer.split())}]", None
    if _FINAL_LABEL in prompt or ACTION.search(own or prompt) or THOUGHT.search(own):
        return f"{thought}\n{_FINAL_LABEL} {answer}", None
    return answer, None


def _acts_in_brackets(text: str) -> bool:
    label = ACTION.search(text)
    return label is not None and text[label.end() :].partition("\n")[0].rstrip().endswith("]")
