"""Reads the commands that the manual shows, so that tests run those very words."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent


def blocks(page):
    """The blocks of commands under each heading. Of a console's transcript, only the commands."""
    found, heading = {}, ""
    for match in re.finditer(
        r"^#+ ([^\n]*)|^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    ):
        heading = match[1] or heading
        if match[2] == "sh":
            found.setdefault(heading, []).append(textwrap.dedent(match[3]))
        elif match[2] == "console":
            typed = re.findall(r"^ *[#$] ((?:.*\\\n)*.*\n)", match[3], re.MULTILINE)
            found.setdefault(heading, []).append("".join(typed))
    return found


def shown(page, language):
    """The page's blocks in another language, such as YAML."""
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / f"{page}.md").read_text(), re.MULTILINE | re.DOTALL
    )


def commands(page, heading, **placeholders):
    """That heading's blocks, with each placeholder replaced."""
    found = blocks("README.md" if page == "README" else f"docs/{page}.md")[heading]
    for name, value in placeholders.items():
        assert any(name in each for each in found), f"{page}: {heading} has no {name}"
        found = [each.replace(name, str(value)) for each in found]
    return found
