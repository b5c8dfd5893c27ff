"""A LangGraph agent that works in a sandbox. Call `solve` with any chat model."""

from bulkhead_sandbox import Sandbox
from bulkhead_sandbox.langgraph import tools
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def solve(model: BaseChatModel, task: str) -> str:
    with Sandbox() as sandbox:
        toolbox = tools(sandbox)
        agent = model.bind_tools(toolbox)
        graph = StateGraph(MessagesState)
        graph.add_node("agent", lambda state: {"messages": [agent.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(toolbox))
        graph.add_edge(START, "agent")
        graph.add_conditional_edges("agent", tools_condition)
        graph.add_edge("tools", "agent")
        state = graph.compile().invoke({"messages": [HumanMessage(task)]})
        return str(state["messages"][-1].text)
