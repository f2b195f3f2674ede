"""The README and docs/, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """Each shell command, as its words."""
    lines = "".join(examples(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def arguments(start):
    """Of the first `dist-mars` command in the manual that starts so."""
    words = ["dist-mars", *start.split()]
    return next(c[1:] for page in PAGES for c in commands(page) if c[: len(words)] == words)
