"""Runs one real team of agents, and prints its result. Usage: drive.py NAME BASE_URL WORKERS MESSAGE...

Each team has a lead, and workers with one tool. What they do is up to the model: see model.py.
"""

import asyncio
import json
import sys

NAME, BASE_URL, WORKERS, TASK, *FOLLOW_UPS = sys.argv[1:]
MODEL, STEPS = "gpt-4.1", 200
LEAD, WORKER = "You lead the stocktaking.", "You count stock in aisle {}."


def look_up(shelf: str) -> str:
    """Say what is on a shelf."""
    return f"The {shelf} shelf holds {sum(shelf.encode())} boxes."


def sdk_agent(name, instructions, **options):
    from agents import Agent, set_default_openai_client
    from openai import AsyncOpenAI

    set_default_openai_client(AsyncOpenAI(base_url=BASE_URL))
    return Agent(name=name, instructions=instructions, model=MODEL, **options)


def sdk_worker(number=1):
    from agents import function_tool

    return sdk_agent(f"worker_{number}", WORKER.format(number), tools=[function_tool(look_up)])


def agents_as_tools():
    from agents import Runner

    lead = sdk_agent("lead", LEAD, tools=[sdk_worker().as_tool("ask_worker", "Have a part counted.", max_turns=STEPS)])
    return Runner.run_sync(lead, TASK, max_turns=STEPS).final_output


def handoffs(**options):
    """A ring: the lead, each worker in turn, and the lead again."""
    from agents import Runner, handoff

    ring = [sdk_agent("lead", LEAD), *(sdk_worker(number + 1) for number in range(int(WORKERS)))]
    for agent, following in zip(ring, ring[1:] + ring[:1], strict=True):
        agent.handoffs = [handoff(following, **options)]
    return Runner.run_sync(ring[0], TASK, max_turns=STEPS).final_output


def nested_handoffs():
    return handoffs(nest_handoff_history=True)


def bare_handoffs():
    from agents.extensions.handoff_filters import remove_all_tools

    return handoffs(input_filter=remove_all_tools)


async def talk(agent, session):
    from agents import Runner

    for message in (TASK, *FOLLOW_UPS):
        result = await Runner.run(agent, message, session=session, max_turns=STEPS)
    return result.final_output


def compaction_session():
    from agents import OpenAIResponsesCompactionSession, SQLiteSession

    agent = sdk_worker()
    return asyncio.run(talk(agent, OpenAIResponsesCompactionSession("stock", SQLiteSession("stock"), model=MODEL)))


def conversations_session():
    from agents import OpenAIConversationsSession

    return asyncio.run(talk(sdk_worker(), OpenAIConversationsSession()))


def supervisor():
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import create_react_agent
    from langgraph_supervisor import create_supervisor

    model = ChatOpenAI(model=MODEL, base_url=BASE_URL)
    worker = create_react_agent(model, [look_up], prompt=WORKER.format(1), name="worker_1")
    team = create_supervisor([worker], model=model, prompt=LEAD).compile()
    return team.invoke({"messages": [("user", TASK)]}, {"recursion_limit": 2 * STEPS})["messages"][-1].content


def crew():
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    common = {"goal": "Count.", "llm": LLM(model=f"openai/{MODEL}", base_url=BASE_URL), "max_iter": STEPS}
    lead = Agent(role="lead", backstory=LEAD, allow_delegation=True, **common)
    worker = Agent(role="worker_1", backstory=WORKER.format(1), tools=[tool(look_up)], **common)
    return Crew(agents=[lead, worker], tasks=[Task(description=TASK, expected_output="A total.", agent=lead)]).kickoff()


try:
    result = {"output": str(globals()[NAME]())}
except Exception as error:
    result = {"error": f"{type(error).__name__}: {error}"}
print(f"\nRESULT {json.dumps(result)}")
