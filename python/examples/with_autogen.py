"""An AutoGen team whose code runs in a sandbox. Await `solve` with any model client."""

from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.models import ChatCompletionClient
from bulkhead_sandbox.autogen import SandboxCodeExecutor


async def solve(model: ChatCompletionClient, task: str) -> str:
    async with SandboxCodeExecutor() as executor:
        coder = AssistantAgent("coder", model_client=model)
        runner = CodeExecutorAgent("runner", code_executor=executor)
        done = TextMentionTermination("TERMINATE", sources=["coder"])
        team = RoundRobinGroupChat([coder, runner], termination_condition=done, max_turns=20)
        return (await team.run(task=task)).messages[-1].to_text()
