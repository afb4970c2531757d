"""Gives MkDocs the files outside docs/ that the manual links to. The README is the site's first page."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for file in (ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "LICENSE", *ROOT.glob("examples/*.py")):
        files.append(File.generated(config, str(file.relative_to(ROOT)), abs_src_path=str(file)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, where docs/ is a level below those files."""
    return re.sub(r"\]\((docs/|\.\./(?=(\.\./)?examples/))", "](", markdown)
