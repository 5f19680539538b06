import pytest

from lightning_nanguard.core import device_errors


@pytest.mark.parametrize(
    ("message", "is_fatal"),
    [
        ("CUDA error: device-side assert triggered", True),
        ("CUDA error: an illegal memory access was encountered", True),
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: uncorrectable NVLink error detected during the execution", True),
        ("CUDA error: the launch timed out and was terminated", True),
        ("CUDA error: unknown error", True),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("unknown error in the tokenizer", False),
    ],
)
def test_which_errors_end_the_process(message, is_fatal):
    assert device_errors.is_fatal(RuntimeError(message)) == is_fatal
