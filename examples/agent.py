"""An agent of OpenAI's Agents SDK that needs two tools, one after the other, on a local model.

pip install openai-agents
unspool serve --model ibm-granite/granite-4.0-350m
python examples/agent.py
"""

import argparse
import asyncio
import json

from agents import Agent, ModelSettings, OpenAIResponsesModel, RunConfig, Runner, RunResult, function_tool
from openai import AsyncOpenAI

CITIES = {"Mara Silva": "Lisbon", "Jon Berg": "Oslo"}
WEATHER = {"Lisbon": {"celsius": 23, "sky": "sunny"}, "Oslo": {"celsius": 2, "sky": "sleet"}}
QUESTION = "Which city does the customer Mara Silva live in, and what is the weather there?"


@function_tool
def get_customer_city(customer_name: str) -> str:
    """Get the city where a customer lives.

    Args:
        customer_name: The customer's name.
    """
    return json.dumps({"city": CITIES.get(customer_name)})


@function_tool
def get_current_weather(city: str) -> str:
    """Get the current weather for a city.

    Args:
        city: The name of the city.
    """
    return json.dumps(WEATHER.get(city))


async def solve(url: str, question: str, instructions: str | None) -> RunResult:
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        agent = Agent(
            name="Support",
            instructions=instructions,
            model=OpenAIResponsesModel("local", client),
            # A small model that may make several calls at once guesses the second one's argument.
            model_settings=ModelSettings(temperature=0, tool_choice="auto", parallel_tool_calls=False),
            tools=[get_customer_city, get_current_weather],
        )
        # By default the SDK uploads a trace of each run to OpenAI.
        return await Runner.run(agent, question, run_config=RunConfig(tracing_disabled=True))


def main(arguments: list[str] | None = None) -> RunResult:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--instructions", help="a system prompt")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    args = parser.parse_args(arguments)

    result = asyncio.run(solve(args.url, args.question, args.instructions))
    for step in result.raw_responses:
        prompt, cached = step.usage.input_tokens, step.usage.input_tokens_details.cached_tokens
        calls = [item.name + item.arguments for item in step.output if item.type == "function_call"]
        print(f"computed {prompt - cached} of {prompt} prompt tokens:", *calls or [result.final_output])
    return result


if __name__ == "__main__":
    main()
