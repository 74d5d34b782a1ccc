"""A tool-using agent. Tools are plain functions, and the session runs them until there is an answer.

Usage: agent.py [MODEL]

The default model makes the call, but is too small to answer well from the result.
"""

import asyncio
import sys

from llama_actors import Text, ToolCall, ToolError, open_model

FORECASTS = {"Oslo": "rain, 9 degrees", "Lima": "sun, 24 degrees"}


def forecast(city: str) -> str:
    """Get today's weather in a city."""
    if city not in FORECASTS:
        raise ToolError(f"there are forecasts only for {', '.join(FORECASTS)}")  # The model reads this.
    return FORECASTS[city]


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with open_model(source) as model:
        chat = await model.session("traveller")
        # A small model must be told which tool to call, and when to stop. A larger one needs neither.
        async with chat.stream(
            "What is the weather in Oslo?",
            tools=[forecast],
            tool_choice="forecast",
            max_tool_rounds=1,
            temperature=0,
            max_tokens=200,
        ) as stream:
            async for event in stream:
                match event:
                    case ToolCall(name, arguments=arguments):
                        print(f"[{name} {arguments}]")
                    case Text(text):
                        print(text, end="", flush=True)
        print()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
