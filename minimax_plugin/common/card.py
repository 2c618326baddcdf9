"""Which GPU this is. The kernels, the tuned file and `tune` all ask here, so that they agree."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    """(0, 0) on AMD, whose numbers mean something else."""
    num_sms: int
    shared_bytes: int
    """The most that one program can have."""

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


def card_of(device: "torch.device | None" = None) -> Card:
    """By default, of the current device."""
    import torch

    found = torch.cuda.get_device_properties(device)
    capability = (0, 0) if torch.version.hip else (found.major, found.minor)
    shared_bytes = getattr(found, "shared_memory_per_block_optin", 2**16)
    return Card(found.name, capability, found.multi_processor_count, shared_bytes)
