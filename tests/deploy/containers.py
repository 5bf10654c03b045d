"""What the Dockerfile's targets set, and whether `latentgate` would start with what it is given."""

import os
import re
import shlex
from unittest import mock

import typer

from latentgate.cli import app
from latentgate.settings import GatewaySettings, WorkerSettings
from tests.processes import ROOT

SETTINGS = {"gateway": GatewaySettings, "worker": WorkerSettings}


def stages():
    """Name -> its instructions as (word, rest), after those of the stage that it builds on."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if named := re.fullmatch(r"FROM (\S+) AS (\S+)", line):
            current = found[named[2]] = list(found.get(named[1], []))
        elif line[:1].isalpha():
            current.append(tuple(line.split(maxsplit=1)))
    return found


def env_of(target):
    pairs = (pair for word, rest in stages()[target] if word == "ENV" for pair in shlex.split(rest))
    return dict(pair.split("=", 1) for pair in pairs)


def settings_of(target, arguments, env):
    """The settings of a container of that target. Raises for an unknown flag or variable."""
    env = env_of(target) | env
    name, *flags = arguments
    assert target.startswith(name)
    known = {f"LATENTGATE_{field.upper()}" for field in SETTINGS[name].model_fields}
    assert {each for each in env if each.startswith("LATENTGATE_")} <= known
    parsed = typer.main.get_command(app).commands[name].make_context(name, flags).params
    with mock.patch.dict(os.environ, env, clear=True):
        return SETTINGS[name](**{k: v for k, v in parsed.items() if v not in (None, ())})
