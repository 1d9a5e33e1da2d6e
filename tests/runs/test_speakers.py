"""Only a person's turn resets the counts or lifts a stop, and only a framework's restart inherits one."""

import pytest

from tests.support.fleet import STUCK, word
from tests.support.provider import Say

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"])
either_way = pytest.mark.parametrize("id", [None, "chat"], ids=["unnamed", "named"])
TASK = "Watch job 42 and tell me when it has finished."
MARKUP = [
    "<system-reminder>The to-do list is empty.</system-reminder>",
    "<task-notification><status>completed</status></task-notification>",
    "This session is being continued from a previous conversation that ran out of context.",
]


@either_way
async def test_markup_neither_resets_the_steps_nor_lifts_their_stop(start_fleet, clock, id):
    agent = (await start_fleet("conversation: {max_steps: 3}")).agent(TASK, id=id)
    answers = [await agent.step()]
    for text in MARKUP * 2:
        clock.time += 30
        answers.append(await agent.hear(text))
    assert [answer.code for answer in answers] == [None] * 3 + ["step_limit"] * 4
    await agent.hear(f"{MARKUP[0]}\nPlease carry on.")
    assert [answer.code for answer in await agent.run()] == [None, None, "step_limit"]


@either_way
async def test_a_person_lifts_a_loop_stop_for_several_steps_and_markup_does_not(start_fleet, clock, id):
    agent = (await start_fleet()).agent(TASK, id=id)
    answers = [(await agent.run(STUCK))[-1]]
    for text in MARKUP:
        clock.time += 30
        answers.append(await agent.hear(text, STUCK))
    assert {answer.code for answer in answers} == {"loop_detected"}
    lifted = [await agent.hear("Try once more.", STUCK), *await agent.run(STUCK)]
    assert ([answer.status for answer in lifted[:2]], lifted[-1].code) == ([200, 200], "loop_detected")
    assert len({answer.conversation for answer in answers + lifted}) == 1


@either_way
async def test_a_person_who_repeats_themselves_is_no_loop(start_fleet, provider, clock, id):
    chat = (await start_fleet("conversation: {max_steps: 2}")).agent("My order 48213 came without its lid.", id=id)
    answers = [await chat.step(Say("I am sorry about the lid."))]
    for _ in range(6):
        clock.time += 3
        answers.append(await chat.hear("talk to a human", "All of our staff are busy at the moment."))
        assert provider.seen[-1].body["messages"] == chat.history[:-1]
    assert {(answer.status, answer.conversation) for answer in answers} == {(200, answers[0].conversation)}


@pytest.mark.parametrize("text", ["Why can't you answer my question about the {}?", "hello?"], ids=["long", "short"])
async def test_a_chat_that_keeps_its_refused_turns_stays_stopped(start_fleet, provider, clock, text):
    chat = (await start_fleet("conversation: {max_usd: 0.1}")).agent("My order 48213 has no lid.", max_tokens=1000)
    answers = [await chat.step(Say("I am sorry about the lid.", tokens=1000))]
    for _ in range(12):
        clock.time += 20
        asked = text if answers[-1].code else "And what about the {} that I ordered with it?"
        answers.append(await chat.hear(asked.format(word()), Say(f"The {word()} is on its way.", tokens=1000)))
    assert {answer.conversation for answer in answers} == {answers[0].conversation}
    assert ({answer.code for answer in answers[3:]}, provider.bill <= 0.1e9) == ({"budget_exceeded"}, True)


async def test_a_greeting_is_served_after_a_stranger_who_began_with_it_was_stopped(start_fleet, clock):
    fleet = await start_fleet()
    stranger = fleet.agent("Hi")
    await stranger.step(Say("Hello! How can I help?"))
    clock.time += 20
    await stranger.hear(TASK, STUCK)
    stopped = (await stranger.run(STUCK))[-1]
    newcomer = await fleet.agent("Hi").step(Say("Hello! How can I help?"))
    assert (stopped.code, newcomer.status) == ("loop_detected", 200)
    assert newcomer.conversation != stopped.conversation


@pytest.mark.parametrize(("seconds", "code"), [(590, None), (610, "loop_detected")])
async def test_an_opening_that_lately_finished_is_not_taken_for_a_restart(start_fleet, clock, seconds, code):
    fleet = await start_fleet()
    await fleet.agent(TASK).step(Say("It has finished."))
    clock.time += seconds
    assert (await fleet.agent(TASK).run(STUCK))[-1].code == "loop_detected"
    assert (await fleet.agent(TASK).step()).code == code


async def test_another_users_opening_is_not_taken_for_a_restart(start_fleet):
    fleet = await start_fleet()
    await fleet.agent(TASK, user="ada").run(STUCK)
    assert [(await fleet.agent(TASK, user=name).step()).code for name in ("bo", "ada")] == [None, "loop_detected"]
