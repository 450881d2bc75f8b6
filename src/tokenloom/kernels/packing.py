"""4-bit codes, two to a byte: the layouts of the device formats in matrix.py, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; bit 3 is the sign
INT4_WORD = 8  # the columns in a 32-bit word


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 codes [..., 2n] to bytes [..., n], the first of each pair in the low half."""
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack_int4(codes: Tensor) -> Tensor:
    """The nibbles of each 32-bit word hold columns 0, 2, 4, 6, 1, 3, 5, 7, so that `(word >> 4 * p) & 0x000F000F` is
    columns 2p and 2p + 1, each where a 16-bit float has its lowest bits. A last word that is short is padded."""
    padded = F.pad(codes, (0, -codes.shape[-1] % INT4_WORD))
    return pack_nibbles(padded.unflatten(-1, (-1, 4, 2)).mT.flatten(-3))


def unpack_int4(packed: Tensor) -> Tensor:
    return unpack_nibbles(packed).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def pack_e2m1(x: Tensor) -> Tensor:
    """Rounds to the nearest e2m1 value."""
    levels = x.new_tensor(E2M1)
    sizes = torch.bucketize(x.abs().contiguous(), (levels[1:] + levels[:-1]) / 2)
    return pack_nibbles(torch.where(x < 0, sizes + 8, sizes).to(torch.uint8))


def unpack_e2m1(packed: Tensor) -> Tensor:
    """As float32."""
    codes = unpack_nibbles(packed).to(torch.int16)
    # Moved to float16's sign, low exponent bits and top mantissa bit, an e2m1 value is 2^14 times too small.
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float().mul_(2.0**14)


def unpack_e8m0(exponents: Tensor) -> Tensor:
    """The MX formats' scales, as float32: bytes that are powers of two, biased by 127."""
    return (exponents.float() - 127).exp2_()
