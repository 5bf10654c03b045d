import os
import subprocess
import sys

import pytest

from latentgate_models.checkpoint import locate
from latentgate_models.contract import LoadError
from tests.processes import SMOL


def test_only_data_is_downloaded_and_it_serves_offline():
    folder = locate("openai-community/gpt2")
    assert (folder / "model.safetensors").exists()
    assert not [*folder.rglob("*.bin"), *folder.rglob("*.onnx"), *folder.rglob("*.py")]
    script = f"from latentgate_models.checkpoint import locate; print(locate({SMOL!r}))"
    online = locate(SMOL)
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == f"{online}\n"
    )


def test_a_mistyped_folder_is_named(tmp_path):
    with pytest.raises(LoadError, match="modle is no folder"):
        locate(str(tmp_path / "modle"))
