"""The collectives that let ranks share a GPU. They need none."""

import os

import torch
from torch import distributed, multiprocessing

from . import ranks


def collect(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks.collect_on_the_host()
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    summed = torch.full(
        (2, 3), (256, 1, 1)[rank], dtype=torch.bfloat16
    ).T  # Sums in bf16 could lose the ones.
    distributed.all_reduce(summed)
    assert (summed == 258).all()
    gathered = torch.empty(3, 2, 2, dtype=torch.float8_e4m3fn)
    distributed.all_gather_into_tensor(gathered, torch.full((4,), float(rank)).to(gathered.dtype))
    assert gathered.float().flatten(1).tolist() == [[each] * 4 for each in range(3)]
    share = torch.empty(1, 2, dtype=torch.bfloat16)
    distributed.reduce_scatter_tensor(share, torch.arange(6).view(3, 2).bfloat16())
    assert share.tolist() == [[6 * rank, 6 * rank + 3]]
    distributed.barrier()


def test_they_give_what_nccls_would(tmp_path):
    multiprocessing.start_processes(collect, [tmp_path / "store"], nprocs=3, start_method="fork")
