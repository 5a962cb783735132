"""An agent of OpenAI's Agents SDK that needs two tools, one after the other, on a local model.

pip install openai-agents
unspool serve --model ibm-granite/granite-4.0-350m
python examples/agent.py
"""

import argparse
import asyncio

from agents import Agent, ModelSettings, OpenAIResponsesModel, RunConfig, Runner, RunResult, function_tool
from openai import AsyncOpenAI

PARCELS = {"A17": "PX-4410", "B52": "PX-9082"}
PLACES = {"PX-4410": "Rotterdam", "PX-9082": "Valencia"}


@function_tool
def get_tracking_number(order_id: str) -> str:
    """Get the tracking number of an order."""
    return PARCELS.get(order_id, "There is no such order.")


@function_tool
def locate_parcel(tracking_number: str) -> str:
    """Get the city where a parcel is now, from its tracking number."""
    return PLACES.get(tracking_number, "There is no such tracking number.")


async def solve(url: str, question: str) -> RunResult:
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        agent = Agent(
            name="Support",
            model=OpenAIResponsesModel("local", client),
            # A small model that may make several calls at once guesses the second one's argument.
            model_settings=ModelSettings(temperature=0, tool_choice="auto", parallel_tool_calls=False),
            tools=[get_tracking_number, locate_parcel],
        )
        # By default the SDK uploads a trace of each run to OpenAI.
        return await Runner.run(agent, question, run_config=RunConfig(tracing_disabled=True))


def main(arguments: list[str] | None = None) -> RunResult:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="In which city is the parcel of order B52 now?")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    args = parser.parse_args(arguments)

    result = asyncio.run(solve(args.url, args.question))
    for step in result.raw_responses:
        prompt, cached = step.usage.input_tokens, step.usage.input_tokens_details.cached_tokens
        calls = [item.name + item.arguments for item in step.output if item.type == "function_call"]
        print(f"computed {prompt - cached} of {prompt} prompt tokens:", *calls or [result.final_output])
    return result


if __name__ == "__main__":
    main()
