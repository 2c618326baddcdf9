import functools
import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="session")
def recorded(tmp_path_factory, checkpoints):
    folder = Path(os.environ.get("MINIMAX_TEST_RECORDS") or tmp_path_factory.mktemp("records"))

    def read(case):
        file = folder / f"{case.name}.json"
        if not file.exists():
            if not (torch.cuda.is_available() and importlib.util.find_spec(case.engine)):
                pytest.skip(f"needs a CUDA GPU and {case.engine}")
            from .record import record

            record(case, folder, checkpoints)
        return json.loads(file.read_text())

    return read


@pytest.fixture(scope="session")
def judge(checkpoints):
    @functools.cache
    def for_checkpoint(name):
        from .judge import Judge
        from .record import checkpoint

        return Judge(name, checkpoint(name, checkpoints))

    return for_checkpoint


@pytest.fixture(scope="session")
def activations(checkpoints):
    @functools.cache
    def for_checkpoint(name):
        from .activation import Activations
        from .record import checkpoint

        return Activations(checkpoint(name, checkpoints))

    return for_checkpoint


@pytest.fixture(scope="session")
def errors(recorded, judge):
    @functools.cache
    def of(case):
        record, against = recorded(case), judge(case.judged_as)
        each = against.prefill_errors(record["text"]), against.decode_errors(record["continuations"])
        both = [errors.mean().item() for errors in each]
        print(f"\n{case.name}: prefill {both[0]:.4f}, decode {both[1]:.4f}")
        return both

    return of
