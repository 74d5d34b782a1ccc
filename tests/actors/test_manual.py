import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "actors.md"


def test_the_manuals_example_prints_what_its_comments_say():
    example = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    result = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == re.findall(r"  # (.*)", example)
    assert result.stderr == ""
