import re

import pytest
from typer.testing import CliRunner

from latentgate.cli import app
from latentgate.settings import GatewaySettings, ServeSettings, WorkerSettings


def sections(command):
    """Heading -> its text, on one line."""
    text = CliRunner().invoke(app, [command, "--help"]).output
    found = re.findall(r"^(\S.*):\n((?: .*\n)+)", text, re.MULTILINE)
    return {heading: " ".join(body.split()) for heading, body in found}


@pytest.mark.parametrize(
    ("command", "settings"),
    [("serve", ServeSettings), ("gateway", GatewaySettings), ("worker", WorkerSettings)],
)
def test_every_flag_is_under_a_heading_with_its_whole_description(command, settings):
    found = sections(command)
    assert re.findall(r"--[\w-]+", found.pop("Other")) == ["--help"]
    assert next(iter(found.values())).startswith("--model TEXT")
    text = "".join(found.values()).replace(" ", "")  # a line may break at a hyphen
    assert "VALUE" not in text
    for field in settings.model_fields.values():
        assert field.description.replace(" ", "") in text


def test_flags_show_their_types_choices_and_defaults():
    found = sections("serve")
    assert "--port INTEGER The port to listen on. Default: 8000." in found["Network and access"]
    assert "--job-timeout NUMBER" in found["Requests and their limits"]
    assert "--quantize [auto|none|bf16|" in found["Models"]
    assert "--generation-config JSON" in found["Models"]
    assert "Required." in sections("worker")["Redis"]
