"""Tests against the installed tensordict, TorchRL, safetensors and NumPy.

$TDICT is the path of the tool, and $TDICT_LIBRARY that of libtdict.so.
"""

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_in_scratch_directory(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
