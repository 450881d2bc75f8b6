"""A checkpoint's scales for an fp8 KV cache. They are applied around the attention kernels, which know of none."""

import torch
from torch import Tensor

from tokenloom.kernels.ops.attention import AttentionCase, Rotation


class CacheScales:
    """The cache holds keys / `key` and values / `value`. The softmax's scale and the output make up for them."""

    def __init__(self, key: float, value: float, case: AttentionCase, rotation: Rotation) -> None:
        self.key, self.value = key, value
        # A norm would undo a scale ahead of it, so there the scale goes into the norm's gains.
        self._unscaled_key_norm = rotation.key_norm
        self._key_norm = None if rotation.key_norm is None else rotation.key_norm / key
        of_keys = key if rotation.key_norm is None else 1.0
        divisors = [of_keys] * case.kv_heads + [value] * case.kv_heads
        self._divisors = torch.tensor(divisors, device=rotation.table.device)[:, None]

    def refresh(self) -> None:
        """After the norm's gains have changed."""
        if self._unscaled_key_norm is not None and self._key_norm is not None:
            self._key_norm.copy_(self._unscaled_key_norm / self.key)

    def divide(self, qkv: Tensor) -> Tensor:
        """In place, on [tokens, heads + 2 * kv heads, head size]."""
        qkv[:, -len(self._divisors) :].div_(self._divisors)
        return qkv

    def rotation(self, unscaled: Rotation) -> Rotation:
        return unscaled._replace(key_norm=self._key_norm)
