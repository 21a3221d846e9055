import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def blocks(page, language="python"):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def test_the_first_example_finds_its_fault(tmp_path):
    pytest.importorskip("torch")
    example = blocks("docs/guide/python.md")[0]
    assert example in blocks("README.md")
    assert len(example.splitlines()) == 10
    (tmp_path / "test_faulty.py").write_text(example)
    (tmp_path / "test_fixed.py").write_text(example.replace("[:128]", ""))
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in run.stdout
    assert re.search(r"E +da .* ok\nE +db .* FAILED\n", run.stdout)
    assert "testing.py" not in run.stdout  # The traceback ends in the user's file.


@pytest.mark.parametrize(("page", "needs"), [("python", "torch"), ("pytorch", "transformers")])
def test_a_pages_blocks_run_in_order(page, needs, tmp_path, monkeypatch):
    pytest.importorskip(needs)
    monkeypatch.chdir(tmp_path)
    code = blocks(f"docs/guide/{page}.md")
    assert len(code) > 1
    exec("\n".join(code), {})
