"""Chat templates: Granite's real one, and one that is as strict as Gemma's."""

from datetime import UTC, datetime

import pytest

from latentgate_models.contract.text import Chat
from latentgate_models.loader.hub import locate
from latentgate_models.text.inputs.chat_template import ChatTemplate
from latentgate_models.text.inputs.tokenizer import Vocabulary
from tests.text.checkpoints import save_byte_tokenizer

HELLO = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"<|start_of_role|>": {}}}}]
CALL = {"id": "1", "function": {"name": "f", "arguments": {"city": "東京"}}}
RESULT = {"role": "tool", "content": "Sunny"}
HISTORY = [HELLO, {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}, RESULT, RESULT]


@pytest.fixture(scope="module")
def granite():
    return Vocabulary(locate("ibm-granite/granite-3.1-1b-a400m-instruct"), 49155, [])


def test_a_template_prints_the_jobs_date(granite):
    template, now = ChatTemplate(granite), datetime.now()
    theirs = granite.tokenizer.apply_chat_template([HELLO], add_generation_prompt=True)
    assert (
        template.encode(Chat([HELLO]), int(now.replace(tzinfo=UTC).timestamp()))
        == theirs["input_ids"]
    )
    assert "January 02, 1970" in granite.decode(template.encode(Chat([HELLO]), 86400))


def test_earlier_calls_have_the_real_marker_and_a_clients_keys_stay_text(granite):
    tokens = ChatTemplate(granite).encode(Chat(HISTORY, TOOLS), 0)
    assert tokens.count(granite.added["<|tool_call|>"]) == 2  # the system prompt has one
    assert (
        tokens.count(granite.added["<|start_of_role|>"]) == len(HISTORY) + 3
    )  # system, tools, reply
    assert '[{"name": "f", "arguments": {"city": "東京"}}, {"name"' in granite.decode(tokens)


def test_roles_still_alternate_after_parallel_results(tmp_path):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ messages | map(attribute='role') | join(' ') }}"
    )
    vocabulary = Vocabulary(tmp_path, 257, [])
    tokens = ChatTemplate(vocabulary).encode(Chat([*HISTORY, HELLO], TOOLS), 0)
    assert vocabulary.decode(tokens) == "user assistant user"
