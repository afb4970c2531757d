"""Follows a tutorial to the letter in an empty folder, with the `yalm` and the `python` on the PATH.

    python scripts/tutorials.py docs/tutorials/first-model.md FOLDER

A block whose first line is a comment with a file's name is saved as that file. A block of `sh` is run.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")


def follow(page: str, folder: Path, environment: dict[str, str] | None = None) -> Iterator[tuple[str, str]]:
    """Gives each block of commands with what it printed."""
    for language, text in BLOCK.findall(page):
        if name := FILE_NAME.match(text):
            (folder / name[1]).write_text(text)
        elif language == "sh":
            done = subprocess.run(
                ["bash", "-euo", "pipefail", "-c", text],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            if done.returncode:
                raise RuntimeError(f"These commands ended with {done.returncode}:\n{text}\n{done.stdout}")
            yield text, done.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    for commands, printed in follow(arguments.page.read_text(), arguments.folder):
        print(f"$ {commands}{printed}", flush=True)
