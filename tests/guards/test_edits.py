"""Whatever we do to a request, a provider that enforces the documented rules accepts it, then and at later steps."""

import os
import random
from itertools import pairwise

import pytest

from tests.support.agents import AGENTS
from tests.support.provider import Say, call, error
from tests.support.proxies import user
from tests.support.shapes import ADAPTIVE, BUDGET, SHAPES, ChatShape, MessagesShape, ResponsesShape, StoredShape
from tests.support.strict import BOUND, StrictProvider, of_type, parts, plain

NOTE = "[Note from the system:"
FIRST_SEED = int(os.environ.get("SEED", "0"))


@pytest.fixture
async def provider(another_provider):
    return await another_provider(StrictProvider)


def words(chance, count):
    return " ".join("".join(chance.choices("abcdefghilmnoprstu", k=7)) for _ in range(count))


async def work(agent, steps, size=20):
    answers = [await agent.step(words(agent.random, 1), words(agent.random, size)) for _ in range(steps)]
    assert [answer.status for answer in answers] == [200] * steps, answers[-1].raw
    return answers


async def loop_until_nudged(agent, form=None):
    for _ in range(10):
        if "nudged" in (await agent.step("42", "pending", form=form)).actions:
            return


def thinking_in(seen):
    return [len(of_type(parts(m["content"]), "thinking")) for m in seen.body["messages"] if m["role"] == "assistant"]


def falling_back(**fallbacks):
    return {model.replace("_", "-"): {"fallbacks": [other]} for model, other in fallbacks.items()}


STAND_INS = falling_back(claude_opus_5_5="claude-haiku-4-5", claude_sonnet_4_6="claude-haiku-5-5", gpt_6_luna="small")
TOLD = {"max_steps": 30, "warn_at": ["10%", "20%", "30%"], "tell_model": True}
MENDING = {"empty_results": "mark", "max_result_chars": 900}
# The action that shows an edit, a policy that makes it, and what has to happen in the run.
EDITS = {
    "nudge": ("nudged", {}, {"loop"}),
    "switch": ("switched", {"loops": {"model": "claude-haiku-5-5", "temperature": 1.5}}, {"loop"}),
    "told": ("told", {"conversation": TOLD}, set()),
    "reask": ("reasked", {"tools": {"invalid_calls": "reask"}}, {"bad call"}),
    "last answer": ("answered", {"conversation": {"max_steps": 2}, "on_stop": "answer"}, set()),
    "shortening": ("trimmed", {"context": {"max_input_tokens": 7000, "keep_steps": 1}}, {"long"}),
    "dropping": ("trimmed", {"context": {"max_messages": 14, "keep_steps": 1}}, set()),
    "digest": ("summarised", {"context": {"max_messages": 14, "keep_steps": 1, "digest_model": "small"}}, set()),
    "overflow": ("trimmed", {"context": {"on_overflow": "trim", "keep_steps": 1}}, {"overflow"}),
    "marks": ("result-marked", {"tools": MENDING}, set()),
    "cuts": ("result-cut", {"tools": MENDING}, {"long"}),
    "limit": ("clamped", {"conversation": {"max_output_tokens_per_call": 2000}}, set()),
    "low limit": ("clamped", {"conversation": {"max_output_tokens_per_call": 10}}, set()),
    "fallback": ("fallback", {"models": STAND_INS, "retries": {"attempts": 1}}, {"outage"}),
    "downgrade": ("downgraded", {"models": STAND_INS, "conversation": {"max_usd": 25, "downgrade_at": 0.00001}}, set()),
    "all at once": (
        "notes-kept",
        {
            "conversation": TOLD | {"max_output_tokens_per_call": 2000}, "models": STAND_INS, "on_stop": "answer",
            "tools": MENDING | {"invalid_calls": "reask"}, "retries": {"attempts": 1},
            "context": {"max_messages": 24, "max_input_tokens": 4000, "keep_steps": 1, "digest_model": "small"},
        },
        {"loop", "bad call", "outage", "long"},
    ),
}  # fmt: skip
MISHAPS = {
    "bad call": call("status", job=7),
    "outage": error(500),
    "overflow": error(400, "prompt is too long", "context_length_exceeded"),
}


async def wander(agent, events):
    """A run of a dozen steps, with a loop in the middle if asked. Gives the errors that the agent met."""
    chance, codes = agent.random, set()
    for step in range(12):
        if step == 3 and "loop" in events:
            takes_notes = [form for form in agent.forms if form not in ("paused", "code")]
            await loop_until_nudged(agent, chance.choice(takes_notes))
        sizes = [0, 5, 60, *[400] * 3 * ("long" in events)]
        first = [MISHAPS[name] for name in MISHAPS if name in events and step > 2 and chance.random() < 0.3]
        job = None if chance.random() < 0.1 else words(agent.random, 1)
        answer = await agent.step(
            job, words(agent.random, chance.choice(sizes)), count=chance.choice([1, 1, 2]), first=first[:1]
        )
        if answer.status != 200:
            codes.add(answer.json["error"].get("code"))
        if answer.code == "step_limit" and "Every job" not in answer.raw.decode():
            break  # the provider never saw this answer, so a history that it keeps can't go on from it
    return codes


@pytest.mark.parametrize("edit", EDITS)
async def test_every_edit_of_every_shape_is_valid(start, provider, edit):
    action, policy, events = EDITS[edit]
    proxy, edited = await start(policy), set()
    for seed, (name, (shape, options)) in enumerate(SHAPES.items(), FIRST_SEED):
        agent = shape(proxy, provider, f"{edit} {seed}", **options)
        codes = await wander(agent, events)
        assert provider.refused == [], name
        assert codes <= {None, "context_length_exceeded", "context_too_large"}, name
        edited |= {agent.path} if action in agent.actions else set()
    assert len(edited) == 3


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agent_that_obeys_a_nudge_goes_on_with_all_its_signed_thinking(start, provider, stream):
    provider.brain = lambda seen: call("status", job=str(len(seen.raw)) if NOTE in seen.text else "42")
    agent = AGENTS["messages"]((await start()).url, stream, model="claude-opus-5-5")
    chance = random.Random(0)
    for _ in range(12):
        await agent.step()
        agent.answer(words(chance, 20) if NOTE in provider.seen[-1].text else "pending")
    assert provider.refused == []
    assert agent.headers["x-loopfuse-actions"] == "notes-kept"
    assert thinking_in(provider.seen[-1]) == [1] * 11


@pytest.mark.parametrize("shape", [name for name in SHAPES if name not in ("stored responses", "a thread")])
async def test_each_request_starts_with_the_one_before_so_the_prompt_cache_holds(start, provider, shape):
    kind, options = SHAPES[shape]
    agent = kind(await start({"conversation": TOLD, "tools": MENDING}), provider, **options)
    await work(agent, 2, size=200)
    await loop_until_nudged(agent, "")
    await work(agent, 4)
    sent = [plain(seen.body[agent.field]) for seen in provider.seen]
    assert {"nudged", "told", "notes-kept"} <= set(agent.actions)
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(sent))


async def test_a_note_is_kept_by_another_proxy_and_its_words_are_not_stored(start, provider, tmp_path):
    agent = MessagesShape(await start(), provider)
    await loop_until_nudged(agent)
    agent.proxy = await start()
    assert "notes-kept" in (await work(agent, 1))[0].actions
    assert not [path for path in tmp_path.glob("ledger.db*") if b"same call" in path.read_bytes()]


async def test_a_note_that_the_policy_has_reworded_costs_only_the_thinking_after_it(start, provider):
    agent = MessagesShape(await start(), provider)
    await loop_until_nudged(agent)
    before = len(provider.seen) - 1
    agent.proxy = await start("loops: {notes: {advice: Stop it.}}")
    await work(agent, 3)
    assert provider.refused == []
    assert thinking_in(provider.seen[-1]) == [1] * before + [0, 1, 1]


async def test_a_note_that_no_model_answered_is_not_kept(start, provider):
    agent = MessagesShape(await start({"conversation": TOLD}), provider)
    await work(agent, 3)
    assert "told" in (await agent.step("a", "done", first=[error(400)])).actions
    await work(agent, 2)
    assert provider.refused == []
    assert "thinking-dropped" not in agent.actions


async def test_shadow_mode_keeps_no_note(start, provider):
    agent = MessagesShape(await start("mode: shadow"), provider)
    for _ in range(10):
        await agent.step("42", "pending")
    assert set(agent.actions) == {"", "would-nudged", "would-stop"}
    assert NOTE not in provider.seen[-1].text


async def test_trimming_drops_the_thinking_that_it_spoils_and_keeps_what_is_written_after(start, provider):
    agent = MessagesShape(await start("context: {max_messages: 24}"), provider)
    await work(agent, 30)
    sent = [plain(seen.body["messages"]) for seen in provider.seen[12:]]
    assert provider.refused == []
    assert {"trimmed", "thinking-dropped"} <= set(agent.actions)
    assert sum(later[: len(earlier)] == earlier for earlier, later in pairwise(sent)) >= 11
    assert sum(thinking_in(seen)[-1] for seen in provider.seen[12:]) >= 11


async def test_a_paused_turn_does_not_get_its_spoilt_thinking_back(start, provider):
    agent = MessagesShape(await start("context: {max_messages: 7, keep_steps: 1}"), provider)
    for form in ("", "", "", "paused", "", "", "paused", "", ""):
        assert (await agent.step(words(agent.random, 1), "done", form=form)).status == 200
    assert provider.refused == []


async def test_a_model_that_signs_under_another_name_refuses_once(start, provider):
    agent = MessagesShape(await start("context: {max_messages: 8}"), provider, model="big")
    await work(agent, 14)
    assert provider.refused == [BOUND]


async def test_a_model_that_does_not_sign_keeps_its_thinking(start, provider):
    agent = MessagesShape(await start("context: {max_messages: 8}"), provider, **BUDGET)
    await work(agent, 8)
    assert "trimmed" in agent.actions
    assert set(thinking_in(provider.seen[-1])) == {1}


async def test_thinking_that_the_client_spoilt_is_its_own_error(start, provider):
    agent = MessagesShape(await start(), provider)
    await work(agent, 3)
    agent.fields["system"] = "Other orders."
    assert (await agent.step("a", "done")).json["error"]["message"] == BOUND
    assert len(provider.refused) == 1


async def test_a_trailing_system_turn_stays_last(start, provider):
    agent = MessagesShape(await start(), provider, system_turns=1)
    await loop_until_nudged(agent)
    *_, noted, last = provider.seen[-1].body["messages"]
    assert (provider.refused, last["role"]) == ([], "system")
    assert NOTE in noted["content"][-1]["text"]


async def test_a_programmatic_result_gets_no_note_and_its_loop_is_still_stopped(start, provider):
    agent = MessagesShape(await start({"tools": MENDING}), provider, forms=("code",))
    codes = [(await agent.step("42", "")).code for _ in range(14)]
    assert (provider.refused, codes[-1]) == ([], "loop_detected")
    assert not {"nudged", "result-marked"} & set(agent.actions)


@pytest.mark.parametrize("form", ["shell", "screen"])
async def test_a_note_follows_an_output_that_takes_no_text(start, provider, form):
    await loop_until_nudged(ResponsesShape(await start(), provider), form)
    assert provider.refused == []
    assert provider.seen[-1].body["input"][-1]["content"].startswith(NOTE)


async def test_no_note_follows_a_prefill(start, provider):
    proxy = await start("tools: {min_steps: 3, final_markers: [ok]}")
    answer = await proxy.chat([user("Count."), {"role": "assistant", "content": "One,", "prefix": True}])
    assert (answer.status, len(provider.seen)) == (200, 1)


@pytest.mark.parametrize("most", range(10, 16))
async def test_trimming_keeps_a_reply_of_two_messages_with_its_reasoning(start, provider, most):
    agent = ResponsesShape(await start({"context": {"max_messages": most, "keep_steps": 1}}), provider, forms=("two",))
    await work(agent, 6)
    assert provider.refused == []
    assert provider.seen[-1].body["input"][1]["type"] == "reasoning"


@pytest.mark.parametrize(("limit", "thinking"), [(2000, {"type": "enabled", "budget_tokens": 1500}), (500, None)])
async def test_a_lowered_chat_limit_takes_the_thinking_budget_with_it(start, provider, limit, thinking):
    proxy = await start({"conversation": {"max_output_tokens_per_call": limit}})
    assert (await proxy.chat(**BUDGET, min_tokens=3000)).status == 200
    assert (provider.seen[0].limit, provider.seen[0].body.get("thinking")) == (limit, thinking)


@pytest.mark.parametrize(
    ("fields", "fallback", "kept"),
    [
        (ADAPTIVE | {"model": "claude-opus-5-5"}, "claude-haiku-4-5", {}),
        (BUDGET | {"temperature": 1}, "claude-haiku-5-5", {"thinking": {"type": "adaptive"}}),
    ],
)
async def test_a_claude_fallback_gets_no_field_that_it_refuses(start, provider, fields, fallback, kept):
    proxy = await start({"models": {fields["model"]: {"fallbacks": [fallback]}}, "retries": {"attempts": 1}})
    answer = await MessagesShape(proxy, provider, **fields).step("a", "done", first=[error(500)])
    first, second = (
        {k: seen.body[k] for k in fields if k in seen.body and k != "max_tokens"} for seen in provider.seen
    )
    assert {"fallback", "adjusted"} <= set(answer.actions)
    assert first.items() <= fields.items() and len(first) >= 3
    assert second == kept | {"model": fallback}


async def test_what_another_fallback_refuses_is_learned_once(start, provider):
    proxy = await start({"models": {"big": {"fallbacks": ["gpt-4.1"]}}, "retries": {"attempts": 1}})
    agent = ChatShape(proxy, provider, model="big", reasoning_effort="high", max_tokens=60_000, temperature=0.5)
    assert [(await agent.step(job, "done", first=[error(500)])).status for job in "abc"] == [200] * 3
    assert len(provider.refused) == 2
    assert (provider.seen[-1].limit, provider.seen[-1].body["temperature"]) == (32_768, 0.5)
    assert (await proxy.chat(model="gpt-4.1", reasoning_effort="high")).status == 400  # its own callers hear the truth


async def test_a_stored_history_goes_on_from_a_reply_that_we_rewrote(start, provider):
    agent = StoredShape(await start("tools: {invented_observations: cut}"), provider)
    await agent.step(None, "", first=[Say("Action: status[42]\nObservation: done")])
    assert "observation-cut" in agent.actions
    assert (await agent.step("a", "done")).status == 200


async def test_each_of_many_empty_results_in_one_turn_is_marked(start, provider):
    agent = MessagesShape(await start({"tools": MENDING}), provider)
    await agent.step("a", "", count=300)
    await work(agent, 1)
    assert provider.seen[-1].text.count("returned nothing") == 300
