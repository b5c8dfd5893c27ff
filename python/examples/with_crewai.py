"""A CrewAI crew that works in a sandbox. Call `solve` with any model."""

from bulkhead_sandbox import Sandbox
from bulkhead_sandbox.crewai import tools
from crewai import Agent, BaseLLM, Crew, Task


def solve(model: BaseLLM | str, task: str) -> str:
    with Sandbox() as sandbox:
        analyst = Agent(
            role="Analyst",
            goal="Answer by running code",
            backstory="You check every figure.",
            llm=model,
            tools=tools(sandbox),
        )
        work = Task(description=task, expected_output="One sentence", agent=analyst)
        return str(Crew(agents=[analyst], tasks=[work]).kickoff())
