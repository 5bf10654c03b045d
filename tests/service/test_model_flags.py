"""`--chat-template` and `--served-model-name`, from the settings to the engine."""

import pytest
from pydantic import ValidationError

from latentgate.settings import EngineSettings, ServeSettings, WorkerSettings
from latentgate.worker.engines import load_engine
from latentgate_models.contract import Job, LoadError
from latentgate_models.contract.text import Chat, TokenizeRequest
from tests.text.checkpoints import save_random


def test_a_file_replaces_the_checkpoints_template(tmp_path):
    save_random(tmp_path, "llama")
    (file := tmp_path / "other.j2").write_text("\ufeffé{{ messages[0].content }}!", "utf-8")
    engine = load_engine(str(tmp_path), EngineSettings(chat_template=[str(file)], device="cpu"))
    request = TokenizeRequest(Chat([{"role": "user", "content": "Hi"}]))
    assert engine.prepare(Job("", "", request, 0), []).ready[0].text == "éHi!"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "No such file"),
        ("{% for m in messages %}", "end of template"),
        ("", "never reads `messages`"),
        ("{{ messages }}", "models that write text"),
    ],
)
def test_a_file_that_cannot_serve_stops_the_start(tmp_path, source, words):
    if source is not None:
        (tmp_path / "t").write_text(source)
    with pytest.raises(LoadError, match=words):
        load_engine("demo", EngineSettings(chat_template=[str(tmp_path / "t")]))


def test_each_name_and_file_goes_to_its_own_model():
    flags = {"served_model_name": ["x=b"], "chat_template": ["t=a"]}
    serve = ServeSettings(model=["a", "b"], **flags)
    assert [(serve.served_name(m), serve.template_file(m)) for m in "ab"] == [
        ("a", "t"),
        ("x", None),
    ]
    assert WorkerSettings(redis_url="r", model="a", **flags).served_name("a") == "a"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"served_model_name": ["x"]}, "NAME=MODEL"),
        ({"chat_template": ["t=c"]}, "FILE=MODEL"),
        ({"served_model_name": ["x=a", "y=a"]}, "takes one"),
        ({"served_model_name": ["b=a"]}, "name of two"),
        ({"served_model_name": ["x=a"], "lora": ["x=path=b"]}, "name of two"),
        ({"lora": ["x=one=a", "x=two=a"]}, "given twice"),
    ],
)
def test_an_unclear_flag_is_refused(flags, words):
    with pytest.raises(ValidationError, match=words):
        ServeSettings(model=["a", "b"], **flags)
