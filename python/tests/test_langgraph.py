import asyncio
import base64

import with_langgraph
from bulkhead_sandbox import AsyncSandbox
from bulkhead_sandbox.langgraph import tools
from conftest import PNG
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.utils.function_calling import convert_to_openai_tool


def call(name, **args):
    return {"type": "tool_call", "id": "1", "name": name, "args": args}


def test_the_example_feeds_the_sandboxs_answer_to_the_model():
    seen = {}

    class Scripted(GenericFakeChatModel):
        def bind_tools(self, tools):
            seen["tools"] = [convert_to_openai_tool(it)["function"] for it in tools]
            return self

        def _generate(self, messages, *args, **named):
            seen["last"] = messages[-1]
            return super()._generate(messages, *args, **named)

    script = [AIMessage("", tool_calls=[call("bash", command="id -u")]), AIMessage("Done.")]
    assert with_langgraph.solve(Scripted(messages=iter(script)), "Who are you?") == "Done."
    assert (seen["last"].content.strip(), seen["last"].status) == ("1000", "success")
    [bash] = [it for it in seen["tools"] if it["name"] == "bash"]
    assert "command" in bash["parameters"]["properties"]


def test_errors_and_images_arrive_as_such_with_either_kind_of_sandbox(sandbox):
    async def check(toolbox):
        [editor] = [it for it in toolbox if it.name == "text_editor"]
        missing = await editor.ainvoke(call("text_editor", command="view", path="/tmp/missing"))
        assert missing.status == "error" and "/tmp/missing" in missing.content
        shown = await editor.ainvoke(call("text_editor", command="view", path="/tmp/a.png"))
        [image] = [it for it in shown.content_blocks if it["type"] == "image"]
        assert (base64.b64decode(image["base64"]), image["mime_type"]) == (PNG, "image/png")

    async def main():
        sandbox.files.write("/tmp/a.png", PNG)
        await check(tools(sandbox))
        async with AsyncSandbox() as other:
            await other.files.write("/tmp/a.png", PNG)
            await check(await tools(other))

    asyncio.run(main())
