"""Errors after which every call on the device raises, until the process ends."""

import re

_ASSERT = re.compile(r"device-side assert")
_OTHERS = re.compile(
    r"illegal (memory access|instruction)|misaligned address|unspecified launch failure|launch timed out"
    r"|uncorrectable (ECC|NVLink) error|(CUDA|HIP) error: (unknown error|hardware stack error|invalid program counter)"
)


def is_assert(error: BaseException | None) -> bool:
    return isinstance(error, RuntimeError) and _ASSERT.search(str(error)) is not None


def is_fatal(error: BaseException | None) -> bool:
    return is_assert(error) or (isinstance(error, RuntimeError) and _OTHERS.search(str(error)) is not None)
