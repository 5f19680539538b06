"""The guard's thresholds, validated in one place for keywords and YAML alike."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

MAX_FILE_BYTES = 1_000_000
_PROBLEMS_SHOWN = 5


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` and `off` as booleans, which would pass for 1 and 0.
        raise ValueError("should be a number, not true or false")
    return value


def _read_count(value: Any) -> Any:
    """YAML takes `1e4` for text."""
    is_exponent = isinstance(value, str) and re.fullmatch(r"\s*\d+\.?\d*e\+?\d+\s*", value, re.IGNORECASE)
    return float(value) if is_exponent else _refuse_bool(value)


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Int = Annotated[int, BeforeValidator(_read_count), Field(lt=2**63)]
_Float = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]


class Config(BaseModel):
    """The keywords of `NanGuardCallback`, which documents them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    action: Annotated[Literal["rollback", "halt", "warn"], BeforeValidator(_lower_case)] = "rollback"
    patience: _Int = Field(10, ge=1)
    max_fault_rate: _Float = Field(0.5, ge=0, le=1)
    fault_window: _Int = Field(1000, ge=1)
    min_loss_scale: _Float = Field(1e-4, ge=1e-30, le=1e30)  # Near 2**-128 the scaler itself corrupts weights.
    max_rollbacks: _Int = Field(3, ge=0)
    rollback_lr_factor: _Float = Field(0.1, gt=0, le=1)
    rollback_reset_steps: _Int = Field(1000, ge=1)
    rollback_on_spike: bool | None = None
    snapshot_every_n_steps: Annotated[_Int, Field(ge=1)] | None = None
    max_snapshot_gb: Annotated[_Float, Field(ge=0)] | None = None
    hold_scheduler_on_overflow: bool = False
    catch_errors: bool = True
    on_bad_samples: Annotated[Literal["auto", "skip_step", "replace"], BeforeValidator(_lower_case)] = "auto"
    diagnose: bool = True
    diagnosis_timeout: _Float = Field(60, gt=0)
    save_reproductions: Annotated[_Int, Field(ge=0)] | None = None
    dirpath: Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)] | None = None

    @property
    def intervenes(self) -> bool:
        return self.action != "warn"

    @property
    def may_replace_samples(self) -> bool:
        return self.on_bad_samples != "skip_step" and self.diagnose and self.intervenes

    @property
    def folder(self) -> str | None:
        return self.dirpath and os.path.expanduser(os.path.expandvars(self.dirpath))


def validate(values: Mapping[Any, Any], source: str) -> Config:
    """Build a `Config`, or raise a `ValueError` that names `source` and the first bad keys."""
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        said = [_describe(problem) for problem in problems[:_PROBLEMS_SHOWN]]
        if len(problems) > len(said):
            said.append(f"and {len(problems) - len(said):,} more problems")
        if any(each.endswith("`") for each in said):  # An unknown key that resembles none.
            said.append(f"the keys are {', '.join(Config.model_fields)}")
        raise ValueError(f"{source}: " + "; ".join(said)) from None
    for name in re.findall(r"\$\{?(\w+)", config.dirpath or ""):
        if not os.environ.get(name):
            raise ValueError(f"{source}: `dirpath` uses the environment variable {name}, which is not set")
    return config


def _describe(problem: Mapping[str, Any]) -> str:
    key = str(problem["loc"][0])
    if key not in Config.model_fields:
        near = difflib.get_close_matches(key[:80].lower(), Config.model_fields, n=1)
        return f"unknown key `{key:.80}`" + (f"; did you mean `{near[0]}`?" if near else "")
    value = problem["input"]
    # Aliases let a few lines of YAML stand for a list that is too large to print.
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else f"{value!r:.80}"
    rule = problem["msg"].removeprefix("Input ").removeprefix("String ").removeprefix("Value error, ")
    return f"`{key}` {rule}, got {shown}"


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key `{key.value:.80}`", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 reads `010` as 8, and `1:30` as 90."""
        return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the validated keywords that a YAML file sets."""
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: larger than 1 MB, which is the limit for a configuration file")
    try:
        values = yaml.load(data, _Loader)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path}: not UTF-8 or UTF-16 text ({error.reason}); save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = str(error).replace('in "<byte string>", ', "at ")
        hint = "\nThis holds a non-breaking space; type a plain one." if "\xa0" in problem else ""
        raise ValueError(f"{path}: {problem:.1000}{hint}") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise ValueError(f"{path}: expected lines of `key: value`, with a space after the colon")
    values = {key: None if value in ("None", "none", "NONE") else value for key, value in values.items()}
    return validate(values, str(path)).model_dump(exclude_unset=True)
