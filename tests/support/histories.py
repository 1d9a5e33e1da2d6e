"""The ways in which agents keep their history. Each takes the messages so far, our reply and a tool's result."""

import json

from tests.support.provider import Say, call
from tests.support.proxies import user

EXAMPLE = "Question: an example\nThought: think\nAction: look\nAction Input: it\nObservation: nothing\n"
OPENING = [{"role": "system", "content": "You watch jobs. For example:\n" + EXAMPLE * 9}, user("Watch job 42.")]


def assistant(text):
    return {"role": "assistant", "content": text}


def parts(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def native(history, reply, result):
    results = [{"role": "tool", "tool_call_id": made["id"], "content": result} for made in reply["tool_calls"]]
    return [*history, reply, *results]


def own_ids(history, reply, result):
    calls = [made | {"id": f"local_{len(history)}Xk29Qw7Lp"} for made in reply["tool_calls"]]
    return native(history, reply | {"tool_calls": calls}, result)


def sliding_window(history, reply, result):
    return history[:2] + native(history, reply, result)[2:][-4:]


def cleared_results(history, reply, result):
    return native(
        [turn | {"content": "[cleared]"} if turn["role"] == "tool" else turn for turn in history], reply, result
    )


def summarised(history, reply, result):
    return native(
        [history[0], user(f"Here is a summary of the conversation to date: {json.dumps(reply)[-9:]}")], reply, result
    )


def legacy_functions(history, reply, result):
    function = reply["tool_calls"][0]["function"]
    return [
        *history,
        {"role": "assistant", "function_call": function},
        {"role": "function", "name": function["name"], "content": result},
    ]


def calls_as_text(history, reply, result):
    return [
        *history,
        parts("assistant", f"Calling tools:\n{reply['tool_calls']!r}"),
        parts("user", f"Observation:\n{result}"),
    ]


def code_agent(history, reply, result):
    echoed = [{"id": f"call_{len(history) // 2}", "type": "function", "function": {"name": "python_interpreter"}}]
    return [
        *history,
        parts("assistant", f"{reply['content']}</code>\nCalling tools:\n{echoed!r}"),
        parts("user", f"Observation:\n{result}"),
    ]


def react(history, reply, result):
    return [*history, assistant(reply["content"]), user(f"Observation: {result}")]


def react_window(history, reply, result):
    return history[:2] + react(history, reply, result)[2:][-4:]


def latest_step_only(history, reply, result):
    return react(history[:2], reply, result)


def bare_output(history, reply, result):
    return [*history, assistant(reply["content"]), user(result)]


def appended_to_our_reply(history, reply, result):
    return [*history, assistant(f"{reply['content']}\nObservation: {result}")]


def assistant_turns_only(history, reply, result):
    return [*history, assistant(reply["content"]), assistant(f"Observation: {result}")]


def one_growing_message(history, reply, result):
    return [*history[:-1], user(f"{history[-1]['content']}{reply['content']}\nObservation: {result}\nThought: ")]


def _text(template):
    return lambda job: Say(template.replace("JOB", str(job)))


def _tool(job, ids=None):
    return Say("", call("status", job=str(job)).calls, ids=ids)


REACT = _text("Thought: I will check it.\nAction: status\nAction Input: JOB")
# name: (how it keeps history, what the model says to check a job)
SHAPES = {
    "native": (native, _tool),
    "constant ids": (native, lambda job: _tool(job, "call_0")),
    "ids made of the tool's name": (native, lambda job: _tool(job, "functions.WebSearch2:0")),
    "own ids": (own_ids, _tool),
    "sliding window": (sliding_window, _tool),
    "sliding window, constant ids": (sliding_window, lambda job: _tool(job, "call_0")),
    "cleared results": (cleared_results, _tool),
    "summarised": (summarised, _tool),
    "legacy functions": (legacy_functions, _tool),
    "calls as text": (calls_as_text, _tool),
    "code agent": (code_agent, _text("Thought: I will check it.\n<code>\nprint(status(job=JOB))\n")),
    "react": (react, REACT),
    "react, windowed": (react_window, REACT),
    "latest step only": (latest_step_only, REACT),
    "numbered and bracketed": (react, _text("Thought 1: Look again.\nAction 1: Status[JOB]")),
    "call syntax": (react, _text("Action: status(JOB)")),
    "code block": (bare_output, _text("Let me check.\n\n```bash\nstatus --job JOB\n```")),
    "json command": (
        bare_output,
        _text('{"thoughts": "Check it.", "command": {"name": "status", "args": {"job": JOB}}}'),
    ),
    "bare command": (bare_output, _text("squeue --job JOB")),
    "chinese": (bare_output, _text("思考：我需要查看任务状态。\n行动：查询状态[JOB]")),
    "appended to our reply": (appended_to_our_reply, REACT),
    "assistant turns only": (assistant_turns_only, REACT),
    "one growing message": (one_growing_message, REACT),
}


async def play(proxy, keep, result, steps, history=OPENING, **options):
    """Gives every answer, up to the first refusal."""
    answers = []
    for step in range(steps):
        answers.append(await proxy.chat(history, **options))
        if answers[-1].status != 200:
            break
        history = keep(history, answers[-1].message, result(step))
    answers[-1].history = history
    return answers


def messages(steps):
    history = [user("Do the task.")]
    for number, (name, arguments, result, *thought) in enumerate(steps):
        function = {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        reply = {
            "role": "assistant",
            "content": "".join(thought),
            "tool_calls": [{"id": f"call_{number}", "function": function}],
        }
        history += native([], reply, result if isinstance(result, str) else json.dumps(result))
    return history


def useful(count):
    return [("read", {"page": page}, f"the text of page {page}") for page in range(count)]
