import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import recbole_ext
from tests.support import ROOT

SOURCES = {"recbole_ext": "recbole_ext", "cli": "recbole_ext/cli", "properties": "recbole_ext/properties"}


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_trains_outside_the_checkout(cycle):
    for name in SOURCES:
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    expected = {
        f"{target}/{path.relative_to(Path('source', name)).as_posix()}"
        for name, target in SOURCES.items()
        for path in Path("source", name).rglob("*.*")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(Path("source/dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall("site")
    script = f"import recbole_ext as r; print(r.__file__, r.train('Pop', '{cycle}', 'run', {{'epochs': 1}})['model'])"
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    printed = subprocess.run(
        [sys.executable, "-c", script], env=environment, check=True, capture_output=True, text=True
    )
    assert printed.stdout.split() == [str(Path("site/recbole_ext/__init__.py").absolute()), "Pop"]


def test_the_public_api_is_documented():
    page = (ROOT / "docs" / "reference" / "python.md").read_text()
    assert all(f"## {name}\n" in page and getattr(recbole_ext, name) for name in recbole_ext.__all__)
