"""Checks lm-eval and LangChain against a running SmolLM2: `python benchmarks/clients.py URL`.

Run it in an environment with `lm-eval[api,hf]` and `langchain-openai`.
"""

import sys

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from lm_eval import simple_evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Burkina Faso": "Ouagadougou",
    "Iceland": "Reykjavík",
}


def likelihoods(model: str, arguments: dict[str, object]) -> list[float]:
    import datasets

    rows = [{"country": country, "answer": i} for i, country in enumerate(CAPITALS)]
    task = {
        "task": "capitals",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    results = simple_evaluate(model, arguments, [task], batch_size=4, device="cpu")
    return [value for row in results["samples"]["capitals"] for value, _ in row["filtered_resps"]]


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"It is sunny in {city}, at 21 degrees."


def main(url: str) -> None:
    ours = likelihoods("local-completions", {"model": MODEL, "base_url": f"{url}/v1/completions"})
    theirs = likelihoods("hf", {"pretrained": MODEL, "dtype": "float32"})
    worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"lm-eval: {len(ours)} log-likelihoods, the largest difference {worst:.1e}")
    assert worst < 1e-3

    chat = ChatOpenAI(
        model=MODEL, base_url=f"{url}/v1", api_key="none", temperature=0, max_tokens=80
    )
    question = HumanMessage("What is the weather in Paris?")
    first, *rest = chat.bind_tools([weather], tool_choice="any").stream([question])
    asking = sum(rest, first)
    results = [weather.invoke(call) for call in asking.tool_calls]
    chunks = list(chat.bind_tools([weather]).stream([question, asking, *results]))
    answer = "".join(chunk.content for chunk in chunks)
    print(f"LangChain: {asking.tool_calls}, then in {len(chunks)} chunks {answer!r}")
    assert asking.tool_calls[0]["args"] == {"city": "Paris"}
    assert "21" in answer


if __name__ == "__main__":
    main(sys.argv[1])
