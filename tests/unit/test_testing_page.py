"""docs/testing.md must describe the system tests as they are."""

import re

from tests.lab import ROOT

PAGE = (ROOT / "docs/testing.md").read_text()


def test_the_example_is_a_whole_test_from_the_file_that_the_page_names():
    ((file, example),) = re.findall(r"`(\S+\.py)`:\n\n```python\n(.*?)\n```", PAGE, re.DOTALL)
    assert example in (ROOT / file).read_text().rstrip().split("\n\n\n")


def test_each_folder_of_system_tests_has_a_row():
    folders = {file.parent.name for file in ROOT.glob("tests/system/*/test_*.py")}
    assert set(re.findall(r"^\| `(\w+)/` \|", PAGE, re.MULTILINE)) == folders
