"""The alphabet of byte-level BPE, in which each byte is one visible character."""

import functools


@functools.cache
def byte_level_characters() -> dict[int, str]:
    """Each byte's character: a visible Latin-1 byte stands for itself, and the others are numbered from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = sorted(set(range(256)) - visible)
    return {byte: chr(byte) for byte in visible} | {byte: chr(0x100 + index) for index, byte in enumerate(hidden)}


@functools.cache
def byte_level_bytes() -> dict[str, bytes]:
    return {character: bytes([byte]) for byte, character in byte_level_characters().items()}
