"""Precision and the CPU's kernels change no bill."""

import torch

from cilbench.runtime.device import Hardware
from tests.support.helpers import get_results


def test_storage_is_billed_the_same_in_bf16_and_fp32(run):
    ledgers = [
        [[task["ledger"] for task in tasks] for tasks in run(["icarl", "der"], precision=precision).tasks]
        for precision in ("bf16", "fp32")
    ]
    assert ledgers[0] == ledgers[1]


def test_a_cpu_without_bf16_gets_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert Hardware.choose("cpu").precision == "fp32"


def test_a_run_needs_no_onednn(run, monkeypatch):
    expected = get_results(run("der", precision="fp32").iloc[0])
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    found = get_results(run("der", precision="fp32").iloc[0])
    assert [task[2:] for task in found] == [task[2:] for task in expected]
