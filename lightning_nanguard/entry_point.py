"""What Lightning's `callbacks_factory` entry points name. Every Trainer imports this, so it imports next to nothing."""

import os
import warnings

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")


def _setting() -> str:
    return os.environ.get("NANGUARD", "").strip().strip("\"'")  # Docker's env files and cmd.exe keep quotes.


def under_fabric() -> list[object]:
    if _setting().lower() not in _OFF:
        warnings.warn(
            "NanGuard: NANGUARD is set, but nothing is guarded: Fabric has none of a Trainer's hooks. Use"
            " `with lightning_nanguard.NanGuard(model, optimizer) as guard:` around your loop.",
            stacklevel=1,
        )
    return []


def from_environment() -> list[object]:
    """The callbacks that the environment variable `NANGUARD` asks for.

    Raises:
        ValueError: If it is neither on, off, `scan` nor the path of a valid configuration file.
    """
    if (value := _setting()).lower() in _OFF:
        return []
    try:
        from lightning_nanguard.callbacks.default_guard import DefaultGuard
        from lightning_nanguard.core.config import read_yaml
    except ImportError as error:
        warnings.warn(f"NanGuard: NANGUARD is set, but this run is not guarded: {error}", stacklevel=1)
        return []
    if value.lower() == "scan":
        return [DefaultGuard(None)]
    try:
        return [DefaultGuard({} if value.lower() in _ON else read_yaml(os.path.expanduser(value)))]
    except OSError as error:
        raise ValueError(
            f"NANGUARD should be 1, 0, scan or the path of a YAML file, got {value!r} ({error.strerror}; the working"
            f" directory is {os.getcwd()})"
        ) from None
    except ValueError as error:
        raise ValueError(f"NANGUARD: {error}") from None
