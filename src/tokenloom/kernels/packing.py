"""4-bit codes, two to a byte: the layouts of the device formats in matrix.py, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; bit 3 is the sign
BLOCK = 32  # the columns that `pack_blocks` mixes


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 codes [..., 2n] to bytes [..., n], the first of each pair in the low half."""
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack_blocks(codes: Tensor) -> Tensor:
    """Each 32 columns as four 32-bit words, of which word t has columns 8p + 2t and the next in nibbles p and p + 4.

    Those are the pairs that thread t of four feeds to the tensor cores, and a shift and a mask put each pair where two
    16-bit floats have their lowest bits. A last block that is short is padded.
    """
    padded = F.pad(codes, (0, -codes.shape[-1] % BLOCK)) if codes.shape[-1] % BLOCK else codes
    planes = padded.unflatten(-1, (-1, 2, 2, 8))
    return (planes[..., 0, :] | planes[..., 1, :] << 4).mT.flatten(-3)


def unpack_blocks(packed: Tensor) -> Tensor:
    pairs = packed.unflatten(-1, (-1, 8, 2)).mT
    return torch.stack([pairs & 15, pairs >> 4], -2).flatten(-4)


def to_e2m1(x: Tensor) -> Tensor:
    """The codes of the nearest e2m1 values."""
    levels = x.new_tensor(E2M1)
    sizes = torch.bucketize(x.abs().contiguous(), (levels[1:] + levels[:-1]) / 2)
    return torch.where(x < 0, sizes + 8, sizes).to(torch.uint8)


def from_e2m1(codes: Tensor) -> Tensor:
    """As float32."""
    codes = codes.to(torch.int16)
    # Moved to float16's sign, low exponent bits and top mantissa bit, an e2m1 value is 2^14 times too small.
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float().mul_(2.0**14)


def unpack_e8m0(exponents: Tensor) -> Tensor:
    """The MX formats' scales, as float32: bytes that are powers of two, biased by 127."""
    return (exponents.float() - 127).exp2_()
