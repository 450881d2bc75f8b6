"""One call through each real SDK, streamed or not."""

import asyncio

import agents
import openai

from tests.server.harness import HELLO


def complete(server, stream, messages=HELLO, model="toy", **fields):
    if not stream:
        return server.openai.chat.completions.create(model=model, messages=messages, **fields)
    usage = {"include_usage": True}
    with server.openai.chat.completions.stream(
        model=model, messages=messages, stream_options=usage, **fields
    ) as events:
        return events.until_done().current_completion_snapshot


def create_message(server, stream, messages=HELLO, max_tokens=500, **fields):
    fields |= {"model": "any-name", "messages": messages, "max_tokens": max_tokens}
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def run_agent(server, stream, api, function, question):
    """The final answer of an agent that has one tool."""
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key") as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=200)
            tools = [agents.function_tool(function)]
            agent = agents.Agent(name="Guide", tools=tools, model=api("toy", client), model_settings=settings)
            if not stream:
                return await agents.Runner.run(agent, question)
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output
