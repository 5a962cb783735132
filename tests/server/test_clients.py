"""Clients with their defaults: each holds a chat, gets a structured output and runs a tool loop, streamed and not.

The fixtures also check each answer and event against the SDKs' types.
"""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest

MODEL = "puppet"


class Person(pydantic.BaseModel):
    name: str
    age: int


class Toolbox:
    def __init__(self):
        self.calls = []

    def find_home(self, person: str) -> str:
        """The city that a person lives in."""
        self.calls.append(("find_home", person))
        return 'Tromsø, "the north"'

    def find_weather(self, city: str) -> str:
        """The weather in a city."""
        self.calls.append(("find_weather", city))
        return "sleet"

    @property
    def functions(self):
        return [self.find_home, self.find_weather]

    @property
    def described(self):
        return [
            {"name": each.__name__, "description": each.__doc__, "parameters": pydantic.TypeAdapter(each).json_schema()}
            for each in self.functions
        ]

    def run(self, name, arguments):
        return getattr(self, name)(**arguments)


# Each takes the user's turns, and gives the last answer.


def openai_chat(turns, stream, output=None, toolbox=None):
    request = {"model": MODEL, "messages": []}
    if output:
        request["response_format"] = output
    if toolbox:
        request["tools"] = [{"type": "function", "function": each} for each in toolbox.described]

    def ask(chat):
        if not stream:
            return (chat.parse if output else chat.create)(**request)
        with chat.stream(**request) as events:
            return events.get_final_completion()

    with openai.OpenAI() as client:
        for turn in turns:
            news = [{"role": "user", "content": turn}]
            while news:
                request["messages"] += news
                message = ask(client.chat.completions).choices[0].message
                request["messages"].append(message)
                news = [
                    {"role": "tool", "tool_call_id": call.id}
                    | {"content": toolbox.run(call.function.name, json.loads(call.function.arguments))}
                    for call in message.tool_calls or ()
                ]
    return message.parsed if output else message.content


def openai_responses(turns, stream, output=None, toolbox=None):
    request = {"model": MODEL}
    if output:
        request["text_format"] = output
    if toolbox:
        request["tools"] = [{"type": "function", **each} for each in toolbox.described]

    def ask(responses, news):
        if not stream:
            return (responses.parse if output else responses.create)(input=news, **request)
        with responses.stream(input=news, **request) as events:
            return events.get_final_response()

    with openai.OpenAI() as client:
        for news in turns:
            while news:
                response = ask(client.responses, news)
                request["previous_response_id"] = response.id
                news = [
                    {"type": "function_call_output", "call_id": item.call_id}
                    | {"output": toolbox.run(item.name, json.loads(item.arguments))}
                    for item in response.output
                    if item.type == "function_call"
                ]
    return response.output_parsed if output else response.output_text


def anthropic_messages(turns, stream, output=None, toolbox=None):
    request = {"model": MODEL, "max_tokens": 200, "messages": []}
    if output:
        request["output_format"] = output
    if toolbox:
        request["tools"] = [{"name": each["name"], "input_schema": each["parameters"]} for each in toolbox.described]

    def ask(messages):
        if not stream:
            return (messages.parse if output else messages.create)(**request)
        with messages.stream(**request) as events:
            return events.get_final_message()

    with anthropic.Anthropic() as client:
        for news in turns:
            while news:
                request["messages"].append({"role": "user", "content": news})
                message = ask(client.messages)
                request["messages"].append({"role": "assistant", "content": message.content})
                news = [
                    {"type": "tool_result", "tool_use_id": block.id, "content": toolbox.run(block.name, block.input)}
                    for block in message.content
                    if block.type == "tool_use"
                ]
    return message.parsed_output if output else message.content[0].text


def openai_agents(turns, stream, output=None, toolbox=None, use_responses=True):
    tools = [agents.function_tool(each) for each in toolbox.functions] if toolbox else []
    agent = agents.Agent(name="Assistant", instructions="Be brief.", tools=tools, output_type=output)

    async def converse():
        history = []
        # The default client would outlive this test's event loop.
        async with openai.AsyncOpenAI() as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            for turn in turns:
                history.append({"role": "user", "content": turn})
                if stream:
                    result = agents.Runner.run_streamed(agent, history, run_config=config)
                    assert [event async for event in result.stream_events()]
                else:
                    result = await agents.Runner.run(agent, history, run_config=config)
                history = result.to_input_list()
        return result.final_output

    return asyncio.run(converse())


def openai_agents_on_chat(*arguments, **settings):
    return openai_agents(*arguments, **settings, use_responses=False)


def pydantic_agent(turns, stream, output=None, toolbox=None, provider="openai"):
    tools = toolbox.functions if toolbox else ()
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", output_type=output or str, tools=tools, instructions="Be brief.")

    async def converse():
        history = []
        async with agent:
            for turn in turns:
                if stream:
                    async with agent.run_stream(turn, message_history=history) as result:
                        answer = await result.get_output()
                else:
                    result = await agent.run(turn, message_history=history)
                    answer = result.output
                history = result.all_messages()
        return answer

    return asyncio.run(converse())


def pydantic_agent_on_messages(*arguments, **settings):
    return pydantic_agent(*arguments, **settings, provider="anthropic")


CLIENTS = [openai_chat, openai_responses, anthropic_messages, openai_agents, openai_agents_on_chat]
CLIENTS += [pydantic_agent, pydantic_agent_on_messages]
pytestmark = [pytest.mark.parametrize("client", CLIENTS), pytest.mark.parametrize("stream", [False, True])]


@pytest.fixture(autouse=True)
def _point_clients_at_the_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def test_a_chat(server, client, stream):
    server.model.cues = {"I am Mara.": "Hello, Mara.", "Hello, Mara.": "You are Mara 🦉"}
    assert client(["I am Mara.", "Who am I?"], stream) == "You are Mara 🦉"


def test_a_structured_output(server, client, stream):
    server.model.line = '{"name": "Mara", "age": 34}'
    server.model.cues = {"final_result": call("final_result", name="Mara", age=34)}  # As pydantic-ai asks for it.
    assert client(["Mara is 34."], stream, output=Person) == Person(name="Mara", age=34)


def test_a_tool_loop_of_two_steps(server, client, stream):
    server.model.line = call("find_home", person="Mara")
    server.model.cues = {"the north": call("find_weather", city="Tromsø"), "sleet": "Take a coat."}
    toolbox = Toolbox()
    assert client(["What should Mara wear?"], stream, toolbox=toolbox) == "Take a coat."
    assert toolbox.calls == [("find_home", "Mara"), ("find_weather", "Tromsø")]
