"""A program that uses a client library as its users do: `python other_clients.py NAME URL`.

It reads a chat's messages, of an image and a question, on stdin and prints its answers. Each
library has a process of its own, in which it can reach nothing but loopback.
"""

import asyncio
import base64
import json
import os
import sys
from typing import Literal

from pydantic import BaseModel


class Animal(BaseModel):
    kind: Literal["cat", "dog", "horse"]
    indoors: bool


def loopback_only(event, arguments):
    """The libraries would otherwise be free to fetch price lists and send telemetry."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        address = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if address not in ("127.0.0.1", b"127.0.0.1"):
            raise OSError(f"a test may not reach {address}")


def langchain(url, messages):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", base_url=url, api_key="EMPTY", temperature=0, max_tokens=40)
    called = model.with_structured_output(Animal, method="function_calling")
    return {
        "whole": model.invoke(messages).content,
        "pieces": [chunk.content for chunk in model.stream(messages)],
        "object": model.with_structured_output(Animal).invoke(messages).model_dump(),
        "call": called.invoke(messages, max_tokens=120).model_dump(),
    }


def litellm(url, messages):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    from litellm import completion

    def ask(**fields):
        fields = {"temperature": 0, "max_tokens": 40, **fields}
        return completion("openai/any", messages, api_base=url, api_key="EMPTY", **fields)

    tool = {"type": "function", "function": {"name": "f", "parameters": Animal.model_json_schema()}}
    called = ask(tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=120)
    return {
        "whole": ask().choices[0].message.content,
        "pieces": [chunk.choices[0].delta.content or "" for chunk in ask(stream=True)],
        "object": json.loads(ask(response_format=Animal).choices[0].message.content),
        "call": json.loads(called.choices[0].message.tool_calls[0].function.arguments),
    }


def parts_of(messages):
    image, question = messages[0]["content"]
    return image["image_url"]["url"], question["text"]


def as_input(messages):
    image, question = parts_of(messages)
    content = [
        {"type": "input_image", "image_url": image, "detail": "low"},
        {"type": "input_text", "text": question},
    ]
    return [{"role": "user", "content": content}]


def responses(url, messages):
    import openai

    client = openai.OpenAI(base_url=url, api_key="EMPTY", _strict_response_validation=True)
    request = {"model": "any", "input": as_input(messages), "temperature": 0}
    request["max_output_tokens"] = 120
    with client.responses.stream(**request) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
    tool, choice = openai.pydantic_function_tool(Animal), {"type": "function", "name": "Animal"}
    (call,) = client.responses.parse(**request, tools=[tool], tool_choice=choice).output
    return {
        "whole": client.responses.create(**request).output_text,
        "pieces": pieces,
        "object": client.responses.parse(**request, text_format=Animal).output_parsed.model_dump(),
        "call": call.parsed_arguments.model_dump(),
    }


def anthropic(url, messages):
    from anthropic import Anthropic

    client = Anthropic(base_url=url.removesuffix("/v1"), api_key="EMPTY")
    image, question = parts_of(messages)
    source = {"type": "base64", "media_type": "image/jpeg", "data": image.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    request = {"model": "any", "messages": [{"role": "user", "content": content}]}
    request |= {"max_tokens": 120, "extra_body": {"temperature": 0}}
    with client.messages.stream(**request) as stream:
        pieces = list(stream.text_stream)
    tool = {"name": "f", "input_schema": Animal.model_json_schema()}
    called = client.messages.create(
        **request, tools=[tool], tool_choice={"type": "tool", "name": "f"}
    )
    return {
        "whole": client.messages.create(**request).content[0].text,
        "pieces": pieces,
        "object": client.messages.parse(**request, output_format=Animal).parsed_output.model_dump(),
        "call": called.content[0].input,
    }


async def agents(url, messages):
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    from agents import Agent, ModelSettings, Runner, function_tool

    calls = []

    @function_tool
    def note(kind: Literal["cat", "dog", "horse"], indoors: bool) -> str:
        calls.append({"kind": kind, "indoors": indoors})
        return "Noted."

    def agent(tool_choice=None, **options):
        settings = ModelSettings(temperature=0, max_tokens=120, tool_choice=tool_choice)
        return Agent("looker", model="any", model_settings=settings, **options)

    given = as_input(messages)
    events = [event async for event in Runner.run_streamed(agent(), given).stream_events()]
    raw = [event.data for event in events if event.type == "raw_response_event"]
    await Runner.run(agent("note", tools=[note]), given)  # a call, its result, and an answer
    return {
        "whole": (await Runner.run(agent(), given)).final_output,
        "pieces": [event.delta for event in raw if event.type == "response.output_text.delta"],
        "object": (await Runner.run(agent(output_type=Animal), given)).final_output.model_dump(),
        "call": calls[0],
    }


async def pydantic_ai(url, messages):
    from pydantic_ai import Agent, BinaryContent, NativeOutput

    image, question = parts_of(messages)
    data, detail = base64.b64decode(image.partition(",")[2]), {"detail": "low"}
    given = [BinaryContent(data, media_type="image/jpeg", vendor_metadata=detail), question]
    settings = {"temperature": 0, "max_tokens": 120, "parallel_tool_calls": False}
    agent = Agent("openai:any", model_settings=settings)
    async with agent.run_stream(given) as stream:
        pieces = [piece async for piece in stream.stream_text(delta=True)]
    return {
        "whole": (await agent.run(given)).output,
        "pieces": pieces,
        "object": (await agent.run(given, output_type=NativeOutput(Animal))).output.model_dump(),
        "call": (await agent.run(given, output_type=Animal)).output.model_dump(),
    }


CLIENTS = {c.__name__: c for c in (responses, anthropic, agents, pydantic_ai, langchain, litellm)}

if __name__ == "__main__":
    sys.addaudithook(loopback_only)
    name, url = sys.argv[1:]
    os.environ |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "EMPTY", "LANGSMITH_TRACING": "false"}
    answers = CLIENTS[name](url, json.load(sys.stdin))
    print(json.dumps(asyncio.run(answers) if asyncio.iscoroutine(answers) else answers))
