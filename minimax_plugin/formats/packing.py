"""The number types and the packing that several formats share."""

import torch

Tensors = dict[str, torch.Tensor]

E4M3_MAX = 448.0
E2M1_MAX = 6.0
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E8M0_BIAS = 127


class UnknownFormat(ValueError):
    """The tensors are in none of this package's formats."""


def groups_of(weight: torch.Tensor, size: int) -> torch.Tensor:
    """Each row cut into groups: fp32 `[rows, groups, size]`."""
    if weight.shape[1] % size:
        raise ValueError(f"rows of {weight.shape[1]} values are no whole groups of {size}")
    return weight.float().unflatten(1, (-1, size))


def scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`values` times the scale of each one's group. `scales` is `[rows, groups]`."""
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def divide(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A group of zeros has the scale 0, and stays zeros."""
    return torch.where(scales > 0, values / scales, 0)


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Saturates, where torch's own conversion would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def to_mx(groups: torch.Tensor, largest: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaled rows and their e8m0 scales. Each scale is rounded up, so that no value exceeds `largest`."""
    scales = groups.abs().amax(2) / largest
    exponents = (scales.log2().ceil() + E8M0_BIAS).clamp(0, 2 * E8M0_BIAS).to(torch.uint8)
    return (groups / from_e8m0(exponents)[..., None]).flatten(1), exponents


def from_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    return torch.exp2(exponents.float() - E8M0_BIAS)


def to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """The nearest 4-bit floats, two in a byte. A code's top bit is its sign."""
    magnitudes = values.new_tensor(E2M1_MAGNITUDES)
    nearest = torch.bucketize(values.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    return pack_nibbles(nearest + 8 * (values < 0), torch.uint8)


def from_e2m1(packed: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[unpack_nibbles(packed).int()]


def pack_nibbles(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Codes from 0 to 15, packed along each row with the first in the lowest bits."""
    codes = codes.to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).flatten().view(dtype).view(len(codes), -1)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    pairs = packed.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(packed), -1)
