"""Compiles a request's schemas in a child process first, to learn whether they are affordable.

Native code cannot be interrupted, nor its memory limited, within the worker's own process.
"""

import os
import resource
import select
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher, LLTokenizer

from latentgate_models import budget
from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Grammar, Json
from latentgate_models.text.outputs.grammar.free_form import RULE, with_free_form
from latentgate_models.text.outputs.grammar.schema import (
    LIMITS,
    SchemaError,
    read_parameters,
    read_schema,
)
from latentgate_models.text.outputs.grammar.schema_rules import ValueRules

SECONDS, SECONDS_PER_MB = 1.0, 10.0  # of CPU time, which grows with the schemas' size
MAX_MEMORY_MB = 512
STACK = 64 << 20  # llguidance recurses through every `$ref` in a chain
OUT_OF_MEMORY = (-signal.SIGABRT, -signal.SIGSEGV)  # Rust aborts; or the stack ran out

_idle: list["subprocess.Popen[bytes]"] = []


class Trial(NamedTuple):
    schema: Json | None
    parameters: list[Json]  # of each tool
    copies: int  # each choice has its own
    grammar: Grammar | None = None


def check_cost(trial: Trial) -> None:
    """Raises `RequestError` past a limit. Whether a schema is valid is left to the real compile."""
    if (
        trial.schema is None and not trial.parameters and not trial.grammar
    ) or budget.already_accepted():
        return
    line = msgspec.json.encode(trial) + b"\n"
    if (exit_code := _run(line)) is None:
        return
    if exit_code == -signal.SIGPROF:
        limit = f"{_seconds(line):.1f} s of CPU time"
    elif exit_code in OUT_OF_MEMORY:
        limit = f"{MAX_MEMORY_MB} MB of memory"
    else:  # not the request's fault, so another attempt may succeed
        raise ChildProcessError(exit_code)
    field = "tools" if trial.schema is None else "response_format"
    field = "structured_outputs" if trial.grammar else field
    remedy = "Simplify it" + (", or ask for fewer choices" if trial.copies > 1 else "")
    message = f"Compiling the schema in `{field}` takes over the limit of {limit}. {remedy}."
    raise RequestError(message, field, "too_complex")


def _seconds(line: bytes) -> float:
    return SECONDS + SECONDS_PER_MB * len(line) / 2**20


def _run(line: bytes) -> int | None:
    """The child's exit code, or `None` if it lived."""
    child = _take_child()
    assert child.stdin and child.stdout
    try:
        with suppress(BrokenPipeError):
            child.stdin.write(line)
            child.stdin.flush()
        answer = select.poll()
        answer.register(child.stdout, select.POLLIN)
        while not answer.poll(1000 * budget.CHECK_INTERVAL):
            budget.check_cancelled()
    except BaseException:
        child.kill()
        child.communicate()
        raise
    if child.stdout.read(1):
        _idle.append(child)
        return None
    child.communicate()
    return child.returncode


def _take_child() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        return _idle.pop()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # it could quote a schema
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # out of Ctrl-C's reach; it ends when its input does
    )


def _serve() -> None:
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_STACK: STACK,
        resource.RLIMIT_AS: MAX_MEMORY_MB << 20,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # macOS refuses some
            resource.setrlimit(kind, (limit, limit))
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, _seconds(line))  # its signal ends the process
        try:
            _compile(msgspec.json.decode(line, type=Trial), tokenizer)
        except (MemoryError, RecursionError):
            os.abort()
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(sys.stdout.fileno(), b".")


def _compile(trial: Trial, tokenizer: LLTokenizer) -> list[LLMatcher]:
    rules = ValueRules()
    options = [f'"{i}:" {rules.add(read_parameters(p))}' for i, p in enumerate(trial.parameters)]
    if trial.schema is not None:
        with suppress(SchemaError):
            options.append(rules.add(read_schema(trial.schema)))
    options += [RULE] * bool(trial.grammar)
    try:
        grammar = with_free_form(f"start: {' | '.join(options)}\n{rules}", trial.grammar)
    except SchemaError:
        return []
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return [matcher.deep_copy() for _ in range(trial.copies)]


if __name__ == "__main__":
    _serve()
