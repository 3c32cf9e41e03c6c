"""Settings shared by the tests."""

TINY = {
    "steps": 6,
    "batch_size": 16,
    "budget": "24KiB",
    "backbone": "small2",
    "tasks": [3, 2, 2],
    "device": "cpu",
}


HEADER = """\
import logging
import numpy as np
import torch
import torch.nn.functional as F
from cilbench.strategies.replay import Replay
"""
