"""The frameworks stay offline, and leave nothing changed in the process."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

TINY_YOLO = {
    "nc": 2,
    "backbone": [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [8, 3, 4]]],
    "head": [[[1], 1, "Detect", ["nc"]]],
}


@pytest.fixture(autouse=True)
def _contained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    switches = torch.backends.cudnn.deterministic, torch.utils.deterministic.fill_uninitialized_memory
    with patch.dict(os.environ, HF_HUB_OFFLINE="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0"):
        yield
    torch.backends.cudnn.deterministic, torch.utils.deterministic.fill_uninitialized_memory = switches
    torch.set_num_threads(1)


@pytest.fixture
def ultralytics(_contained, tmp_path_factory, monkeypatch):
    os.environ["YOLO_CONFIG_DIR"] = str(tmp_path_factory.getbasetemp())
    # Importing it replaces these for the whole process.
    for owner, name in (torch, "save"), (pytest.importorskip("PIL.Image"), "open"):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    library = pytest.importorskip("ultralytics")
    (library.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # or it would be fetched
    monkeypatch.setattr("ultralytics.utils.torch_utils.NUM_THREADS", 1)
    return library


@pytest.fixture
def tiny_yolo(ultralytics):
    """The file that describes it."""
    Path("tiny.yaml").write_text(json.dumps(TINY_YOLO))
    return "tiny.yaml"
