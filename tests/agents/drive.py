"""Runs one real framework with its default settings, and prints its result. Usage: drive.py NAME BASE_URL"""

import json
import sys

NAME, BASE_URL = sys.argv[1:]
MODEL, TASK, STEPS = "gpt-4.1", "Tell me when the jobs are done.", 50


def check_status(job_id: str) -> str:
    """Return the status of a job.

    Args:
        job_id: The job to look at.
    """
    return f"job {job_id} is still pending"


def openai_agents():
    from agents import Agent, Runner, function_tool, set_default_openai_client
    from openai import AsyncOpenAI

    set_default_openai_client(AsyncOpenAI(base_url=BASE_URL))
    agent = Agent(name="watcher", model=MODEL, tools=[function_tool(check_status)])
    return Runner.run_sync(agent, TASK, max_turns=STEPS).final_output


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=MODEL, base_url=BASE_URL), [check_status])
    return agent.invoke({"messages": [("user", TASK)]}, {"recursion_limit": 2 * STEPS})["messages"][-1].content


def langchain_classic():
    from langchain_classic.agents import AgentExecutor, create_react_agent
    from langchain_classic.agents.mrkl import prompt
    from langchain_core.prompts import PromptTemplate
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    template = PromptTemplate.from_template(
        "\n\n".join([prompt.PREFIX, "{tools}", prompt.FORMAT_INSTRUCTIONS, prompt.SUFFIX])
    )
    tools = [tool(check_status)]
    agent = create_react_agent(ChatOpenAI(model=MODEL, base_url=BASE_URL), tools, template)
    return AgentExecutor(agent=agent, tools=tools, max_iterations=STEPS).invoke({"input": TASK})["output"]


def smolagents_tools(kind="ToolCallingAgent"):
    import smolagents

    model = smolagents.OpenAIModel(MODEL, api_base=BASE_URL)
    return getattr(smolagents, kind)([smolagents.tool(check_status)], model, max_steps=STEPS).run(TASK)


def smolagents_code():
    return smolagents_tools("CodeAgent")


def crewai():
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    llm = LLM(model=f"openai/{MODEL}", base_url=BASE_URL)
    agent = Agent(
        role="Watcher", goal="Report.", backstory="You watch.", tools=[tool(check_status)], llm=llm, max_iter=STEPS
    )
    return Crew(agents=[agent], tasks=[Task(description=TASK, expected_output="One sentence.", agent=agent)]).kickoff()


try:
    result = {"output": str(globals()[NAME]())}
except Exception as error:
    result = {"error": str(error)}
print(f"\nRESULT {json.dumps(result)}")
