"""An agent of the OpenAI Agents SDK that works in a sandbox. Await `solve` with any model."""

from agents import Agent, Model, Runner
from bulkhead_sandbox import AsyncSandbox
from bulkhead_sandbox.openai_agents import tools


async def solve(model: Model | str, task: str) -> str:
    async with AsyncSandbox() as sandbox:
        agent = Agent(name="Analyst", model=model, tools=await tools(sandbox))
        return str((await Runner.run(agent, task)).final_output)
