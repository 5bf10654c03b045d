"""A tool round trip through one client library, as its users write it. Prints the streamed pieces.

It runs in the clients' own environment: `python round_trip.py FUNCTION`.
"""

import asyncio
import json
import os
import sys

URL, MODEL, QUESTION, RESULT = (os.environ[name] for name in ("URL", "MODEL", "QUESTION", "RESULT"))
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def weather(city: str) -> str:
    """The weather in a city."""
    return {"Paris": RESULT}[city]


async def openai_agents():
    from agents import Agent, Runner, function_tool

    agent = Agent(
        "forecaster", instructions="Be brief.", model=MODEL, tools=[function_tool(weather)]
    )
    async for event in Runner.run_streamed(agent, QUESTION).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            yield event.data.delta


async def pydantic_ai():
    from pydantic_ai import Agent

    async with Agent(f"openai:{MODEL}", tools=[weather]).run_stream(QUESTION) as run:
        async for piece in run.stream_text(delta=True, debounce_by=None):
            yield piece


async def anthropic():
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=100,
        tools=[anthropic.beta_tool(weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=True,
    )
    for stream in runner:
        for piece in stream.text_stream:
            yield piece


async def langchain(**options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, messages = ChatOpenAI(model=MODEL, **options).bind_tools([weather]), [QUESTION]
    first, *rest = model.stream(messages)
    reply = sum(rest, first)
    for chunk in model.stream([*messages, reply, *map(tool(weather).invoke, reply.tool_calls)]):
        yield chunk.text


def langchain_responses():
    return langchain(use_responses_api=True, use_previous_response_id=True)


def _llama_index_model():
    from llama_index.llms.openai_like import OpenAILike

    return OpenAILike(
        model=MODEL, api_base=f"{URL}/v1", is_chat_model=True, is_function_calling_model=True
    )


async def llama_index():
    from llama_index.core.agent.workflow import AgentStream, FunctionAgent

    run = FunctionAgent(tools=[weather], llm=_llama_index_model()).run(QUESTION)
    async for event in run.stream_events():
        if isinstance(event, AgentStream):
            yield event.delta


async def litellm():
    import litellm

    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    messages = [{"role": "user", "content": QUESTION}]
    options = {"model": f"openai/{MODEL}", "messages": messages, "tools": tools, "stream": True}
    reply = litellm.stream_chunk_builder(list(litellm.completion(**options))).choices[0].message
    [call] = reply.tool_calls
    result = weather(**json.loads(call.function.arguments))
    messages += reply, {"role": "tool", "tool_call_id": call.id, "content": result}
    for chunk in litellm.completion(**options):
        yield chunk.choices[0].delta.content


async def retrieval():
    """Embeds, reranks and answers. Only the right passage tells the model what to say."""
    import litellm
    from langchain_openai import OpenAIEmbeddings
    from llama_index.core import VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.postprocessor.jinaai_rerank import JinaRerank

    name, question = os.environ["EMBEDDER"], "What is the weather in Paris?"
    passages = [
        "Tea is a drink.",
        f"The weather in Paris: {RESULT}",
        "It rains in Bergen.",
        "Paris is large.",
    ]
    embedder = OpenAILikeEmbedding(model_name=name, api_base=f"{URL}/v1", api_key="key")
    index = VectorStoreIndex([TextNode(text=text) for text in passages], embed_model=embedder)
    reranker = JinaRerank(1, os.environ["RERANKER"], base_url=f"{URL}/v1", api_key="key")
    engine = index.as_query_engine(
        _llama_index_model(), similarity_top_k=3, node_postprocessors=[reranker], streaming=True
    )
    vector = embedder.get_query_embedding(question)
    assert (
        OpenAIEmbeddings(model=name, check_embedding_ctx_length=False).embed_query(question)
        == vector
    )
    assert litellm.embedding(f"openai/{name}", [question]).data[0]["embedding"] == vector
    for piece in engine.query(question).response_gen:
        yield piece


async def main(name):
    print(json.dumps([piece async for piece in globals()[name]() if piece]))


asyncio.run(main(sys.argv[1]))
