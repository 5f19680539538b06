import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import lightning_nanguard
from tests.helpers import ROOT


def test_every_public_name_resolves_and_is_documented():
    assert dir(lightning_nanguard) == lightning_nanguard.__all__
    reference = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for name in lightning_nanguard.__all__:
        assert getattr(lightning_nanguard, name).__doc__
        assert f"`{name}" in reference


def test_tensorboard_and_the_report_command_import_neither_torch_nor_lightning():
    program = (
        "import sys, lightning_nanguard.dashboard.plugin, lightning_nanguard.cli, lightning_nanguard.core.policy;"
        "print(sorted({'torch', 'lightning', 'pytorch_lightning'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_the_wheel_holds_every_file_of_the_package():
    shutil.copytree(
        ROOT / "lightning_nanguard", "source/lightning_nanguard", ignore=shutil.ignore_patterns("__pycache__")
    )
    expected = {path.relative_to("source").as_posix() for path in Path("source").rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if "dist-info" not in name} == expected
    assert "lightning_nanguard/py.typed" in expected
