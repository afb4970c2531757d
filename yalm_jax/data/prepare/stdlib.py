"""Real text that needs no download: the source of the running Python's standard library."""

import os
import sysconfig
import zlib
from pathlib import Path

from yalm_jax.errors import require

_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_LINES_A_DOCUMENT = 200


def stdlib_documents(max_chars: int) -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if name not in _LEFT_OUT]
        files += [
            Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name
        ]
    require(files, f"Found no Python source under {root}. Set data.path to a token store.")

    documents: list[str] = []
    for file in sorted(files, key=lambda file: zlib.crc32(os.fsencode(file.relative_to(root)))):
        lines = file.read_text("utf-8", errors="ignore").splitlines(keepends=True)
        for start in range(0, len(lines), _LINES_A_DOCUMENT):
            documents.append("".join(lines[start : start + _LINES_A_DOCUMENT]))
            max_chars -= len(documents[-1])
            if max_chars <= 0:
                return documents
    return documents
