"""What preparing a job may cost: just under each limit, just over it, and ten times over."""

import io
import itertools
import time

import psutil
import pytest
from PIL import Image

from latentgate_models import budget, uploads
from latentgate_models.contract import Job, RequestError, Started
from latentgate_models.contract.text import Chat, TextRequest, TokenizeRequest
from latentgate_models.loader.hub import locate
from latentgate_models.text.inputs.processor import InputProcessor
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.grammar import mask_budget, trial
from tests import floods
from tests.processes import SMOL

MB = 1 << 20


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(locate(SMOL), 49152, [])


def prepare(vocabulary, request, context=8192):
    return InputProcessor(vocabulary, context, {}).prepare(Job("id", "model", request, 0), [])


def spin(seconds):
    def now():
        return time.thread_time()

    began = now()
    while now() - began < seconds:
        pass


def test_a_cpu_limit_counts_only_cpu_time_and_spares_an_accepted_job():
    with budget.cpu_limit(0.1, "Spinning", "x"):
        time.sleep(0.15)
        spin(0.07)
    for seconds in 0.15, 1:
        with pytest.raises(RequestError, match=r"0\.1 s"), budget.cpu_limit(0.1, "Spinning", "x"):
            spin(seconds)
    with budget.preparing(lambda: False, accepted=True), budget.cpu_limit(0.01, "Spinning", "x"):
        spin(0.05)


def test_a_block_that_passes_its_limit_after_its_last_call_ends_as_it_would_have():
    def refuse():
        raise KeyError(sum(range(3_000_000)))

    with budget.cpu_limit(0.001, "Adding", "x"):
        total = sum(range(3_000_000))
    with pytest.raises(KeyError, match=str(total)), budget.cpu_limit(0.001, "Adding", "x"):
        refuse()


def test_a_prompt_is_truncated_alike_on_a_worker_with_a_longer_context(vocabulary):
    job = Job("id", "model", TextRequest([[5] * 300], truncate_prompt_tokens=-1), 0)
    [choice] = InputProcessor(vocabulary, 200, {}).prepare(job, [Started(100)]).choices
    assert (len(choice.sequence.tokens), choice.limit) == (99, 1)


def test_a_template_that_loops_is_stopped_by_its_limit_or_by_a_cancel(vocabulary, monkeypatch):
    loop = "{% for a in messages %}{% for b in messages %}{{ b.content | trim }}{% endfor %}"
    monkeypatch.setattr(vocabulary.tokenizer, "chat_template", loop + "{% endfor %}")
    request = TextRequest([Chat([{"role": "user", "content": ""}] * 15_000)])
    with pytest.raises(RequestError, match=r"template takes over the limit of 1\.8 s"):
        prepare(vocabulary, request)
    checks = itertools.count()
    with pytest.raises(budget.Cancelled), budget.preparing(lambda: next(checks) > 5, False):
        prepare(vocabulary, request)


def test_text_is_measured_before_it_is_tokenized(vocabulary, monkeypatch):
    context = 1 << 16  # 16 bytes for each of its tokens are 1 MB
    with pytest.raises(RequestError, match=r"prompt has \d+ tokens"):
        prepare(vocabulary, TextRequest([" information".ljust(16, "!") * context]), context)
    for size, words in (MB + 1, "limit of 1048576"), (10 * MB, "cannot fit"):
        with pytest.raises(RequestError, match=words):
            prepare(vocabulary, TextRequest(["a" * size]), context)
        with pytest.raises(RequestError, match="limit of 1048576"):
            prepare(vocabulary, TokenizeRequest("a" * size))
    monkeypatch.setattr(vocabulary.tokenizer, "chat_template", "{{ 'a' * size }}")
    for size in 2 * MB + 1, 20 * MB:
        chat = Chat([{"role": "user", "content": ""}], template_kwargs={"size": size})
        with pytest.raises(RequestError, match="limit of 2097152"):
            prepare(vocabulary, TextRequest([chat]))


@pytest.mark.slow
def test_128_tools_of_50_different_ranges(vocabulary):
    def tool(i):
        bounds = ({"type": "integer", "minimum": i, "maximum": 999 + 50 * i + j} for j in range(50))
        fields = {f"f{j}": each for j, each in enumerate(bounds)}
        return {"function": {"name": f"g{i}", "parameters": {"properties": fields}}}

    chat = Chat([{"role": "user", "content": "Hi"}], list(map(tool, range(128))))
    assert prepare(vocabulary, TextRequest([chat]), context=1 << 18).choices


def test_a_schemas_memory_counts_for_each_choice():
    schema = {"properties": {f"p{i}": {"pattern": f"^{i}[a-z]{{3}}x+$"} for i in range(300)}}
    trial.check_cost(trial.Trial(schema, [], 128))
    with pytest.raises(RequestError, match="512 MB"):
        trial.check_cost(trial.Trial(schema, [], 128_000))


def test_a_cancel_ends_a_schemas_compile():
    trial.check_cost(trial.Trial({}, [], 1))
    child = psutil.Process(trial._idle[-1].pid)
    with pytest.raises(budget.Cancelled), budget.preparing(lambda: True, accepted=False):
        trial.check_cost(trial.Trial(floods.SLOW_REGEXES, [], 1))
    assert not child.is_running()


@pytest.mark.parametrize(("ms", "masks"), [(4.9, 9000), (5.1, 5000), (50, 11)])
def test_slow_masks_end_their_job(ms, masks):
    limit, done = mask_budget.MaskBudget(49152), 0
    try:
        while done < 9000:
            limit.spend(ms / 1000, "tools")
            done += 1
    except RequestError as error:
        assert "5 ms" in str(error)
    assert done == pytest.approx(masks, rel=0.02, abs=1)


def test_a_jpeg_of_endless_scans_is_stopped(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SECONDS", 0.2)
    Image.new("L", (2000, 2000)).save(file := io.BytesIO(), "JPEG", progressive=True)
    data = file.getvalue()
    assert uploads.read_upload(data, "image").size == (2000, 2000)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(RequestError, match="Decoding image takes over"):
        uploads.read_upload(data[:-2] + last_scan * 20_000 + data[-2:], "image")
