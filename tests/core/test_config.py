import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lightning_nanguard import NanGuardCallback
from lightning_nanguard.core.config import Config, read_yaml
from tests.helpers import ROOT, Model, fit, make_batches

TEXT = "# Grenzwerte für lange Läufe\npatience: 5\nmin_loss_scale: 1e-3\n"


class Remembering(NanGuardCallback):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.keywords = keywords


def from_bytes(data, **overrides):
    Path("guard.yaml").write_bytes(data)
    return Config(**Remembering.from_yaml("guard.yaml", **overrides).keywords)


def test_the_default_file_the_keywords_and_the_model_agree():
    keywords = {name: parameter.default for name, parameter in inspect.signature(NanGuardCallback).parameters.items()}
    assert keywords.pop("sample_id") is None
    assert read_yaml(ROOT / "configs/default.yaml") == keywords == Config().model_dump()


def test_the_strict_file_halts_at_the_first_fault_and_the_long_one_rides_it_out():
    made = make_batches(6, {2: "forward"})
    with pytest.raises(RuntimeError, match="Training halted"):
        fit(Model(), made, NanGuardCallback.from_yaml(ROOT / "configs/strict.yaml"))
    assert fit(Model(), made, NanGuardCallback.from_yaml(ROOT / "configs/long_run.yaml")).global_step == 6


def test_the_lightning_cli_example_runs():
    program = "from lightning.pytorch.cli import LightningCLI; LightningCLI()"
    command = [sys.executable, "-c", program, "fit", "--config", ROOT / "configs/lightning_cli.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "NanGuard: 20 steps, 20 applied" in result.stdout + result.stderr
    saved = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())
    assert saved["trainer"]["callbacks"][0]["init_args"]["min_loss_scale"] == 1e-3


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        b"---\npatience: '5'\nmin_loss_scale: \"0.001\"\n...\n",
        b'{"patience": 5.0, "min_loss_scale": 1E-3}',
    ],
)
def test_files_as_people_save_them(data):
    assert from_bytes(data) == Config(patience=5, min_loss_scale=0.001)


@pytest.mark.parametrize("data", [b"", b"\n", b"# nothing yet\n", b"\xef\xbb\xbf"])
def test_an_empty_file_gives_the_defaults(data):
    assert from_bytes(data) == Config()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("action: Halt", {"action": "halt"}),
        ("action: WARN ", {"action": "warn"}),
        ("rollback_reset_steps: 1e4", {"rollback_reset_steps": 10_000}),
        ("rollback_reset_steps: 2.5E+3", {"rollback_reset_steps": 2500}),
        ("fault_window: 1_000", {"fault_window": 1000}),
        ("max_snapshot_gb: None\ndirpath: none", {}),
        ("max_snapshot_gb: null\ndirpath: ~", {}),
        ("diagnose: False\nrollback_on_spike: 'true'", {"diagnose": False, "rollback_on_spike": True}),
    ],
)
def test_values_as_people_type_them(line, expected):
    assert from_bytes(line.encode()) == Config(**expected)


@pytest.mark.parametrize("dirpath", ["$SCRATCH/guard", "${SCRATCH}/guard", "~/scratch/guard"])
def test_variables_in_the_path_are_expanded(dirpath, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    Path("guard.yaml").write_text(f"dirpath: {dirpath}")
    fit(Model(), make_batches(2, {1: "input"}), guard := NanGuardCallback.from_yaml("guard.yaml"))
    assert Path(guard.incidents[0].path).parent == tmp_path / "scratch/guard"


def test_an_unset_variable_is_named_but_does_not_keep_a_pickle_from_opening(monkeypatch):
    monkeypatch.setenv("SCRATCH", "scratch")
    pickled = pickle.dumps(NanGuardCallback(dirpath="$SCRATCH/guard"))
    monkeypatch.delenv("SCRATCH")
    assert pickle.loads(pickled).stats.steps == 0
    with pytest.raises(ValueError, match=r"^guard.yaml: .* SCRATCH, which is not set"):
        from_bytes(b"dirpath: ${SCRATCH}/guard")
    with pytest.raises(ValueError, match="SCRATCH, which is not set"):  # The way that LightningCLI's YAML takes.
        NanGuardCallback(dirpath="$SCRATCH/guard")


def test_keywords_win_over_the_file():
    assert from_bytes(TEXT.encode(), patience=7, dirpath=Path("out")) == Config(
        patience=7, min_loss_scale=1e-3, dirpath="out"
    )


ALIAS_BOMB = "a: &a [0, 0]\n" + "".join(
    f"{'a' * n}: &{'a' * n} [*{'a' * (n - 1)}, *{'a' * (n - 1)}]\n" for n in range(2, 60)
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"patiense: 3", "unknown key `patiense`; did you mean `patience`"),
        (b"nanguard:\n  patience: 3", "unknown key `nanguard`"),
        (b"7: 3", "unknown key `7`"),
        (b"patience: 3\n'patience': 4", "duplicate key `patience`"),
        (b"patience: 0", "`patience` should be greater than or equal to 1, got 0"),
        (b"patience: yes", "`patience` should be a number"),
        (b"patience: 2.5", "`patience`"),
        (b"patience: 1.25e1", "`patience`"),
        (b"patience: None", "`patience`"),
        (b"patience:", "`patience`"),
        (b"max_fault_rate: 50%", "`max_fault_rate`"),
        (b"max_fault_rate: 0,5", "`max_fault_rate`"),
        (b"min_loss_scale: .nan", "`min_loss_scale`"),
        (b"action: off", "`action` should be 'rollback', 'halt' or 'warn'"),
        (b"patience:3", "a space after the colon"),
        ("action: halt\npatience:\xa03\ndiagnose: no".encode(), "non-breaking space"),
        (b"patience: [", "line 1"),
        (b"dirpath: !!python/object/apply:os.getcwd []", "python/object"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        pytest.param(b"#" * 1_000_001, "larger than 1 MB", id="large"),
        pytest.param(b"[" * 10_000, "recursion", id="deep"),
        pytest.param(f"{ALIAS_BOMB}patience: *{'a' * 59}".encode(), "`patience`.*got a list", id="aliases"),
    ],
)
def test_a_bad_file_is_named_with_its_key(data, message):
    with pytest.raises(ValueError, match=f"(?s)^guard.yaml: .*{message}"):
        from_bytes(data)


def test_keywords_are_checked_like_the_file():
    with pytest.raises(ValueError, match="`rollback_lr_factor` should be less than or equal to 1, got 2"):
        NanGuardCallback(rollback_lr_factor=2)
    with pytest.raises(ValueError, match="did you mean `patience`"):
        from_bytes(b"", patiense=2)


@pytest.mark.parametrize(("text", "patience"), [("010", 10), ("1_000", 1000), ("0x10", None), ("1:30", None)])
def test_a_count_is_decimal(text, patience):
    (path := Path("guard.yaml")).write_text(f"patience: {text}")
    if patience is None:
        with pytest.raises(ValueError, match="`patience` should be a valid integer"):
            read_yaml(path)
    else:
        assert read_yaml(path) == {"patience": patience}


def test_the_message_for_another_programs_file_is_short():
    (path := Path("labels.yaml")).write_text("".join(f"class_{index}: {index}\n" for index in range(1000)))
    with pytest.raises(ValueError, match="and 995 more problems; the keys are action") as raised:
        read_yaml(path)
    assert len(str(raised.value)) < 600
