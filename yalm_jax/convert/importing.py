"""Converts Yandex's release into a model folder, a tensor at a time."""

import itertools
import json
import logging
import os
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from yalm_jax import excp
from yalm_jax.convert.release import SEQ_LEN, Release
from yalm_jax.data.tokenizer import Tokenizer, find_tokenizer, open_tokenizer, require_fits
from yalm_jax.errors import UserError, require
from yalm_jax.excp.format import LOCK_FILE
from yalm_jax.model.specs import named_specs
from yalm_jax.paths import is_remote, replace_file
from yalm_jax.run import model_folder
from yalm_jax.run.model_folder import DESCRIPTION, IMPORT_RECORD

MAX_SHOWN = 20

log = logging.getLogger(__name__)


def import_yalm(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    heads: int | None = None,
    vocab_file: str | os.PathLike[str] | None = None,
) -> None:
    """The same call resumes an import that was cut short."""
    require(
        not (is_remote(source) or is_remote(out)),
        "An import works between local folders. Copy its result to the bucket afterwards.",
    )
    require(heads is None or heads >= 1, f"--heads must be at least 1, not {heads}.")
    release, folder = Release(Path(source).expanduser(), heads), Path(out).expanduser()
    kept = find_tokenizer(folder) if (folder / IMPORT_RECORD).exists() else None
    tokenizer = kept if kept and vocab_file is None else _find_vocabulary(release, vocab_file)
    if kept and tokenizer:
        require(
            kept.content == tokenizer.content,
            f"{folder} already has another vocabulary. Remove its {kept.file_name}.",
        )
    for extra in release.ignored[:MAX_SHOWN]:
        log.warning("Ignoring the extra key in %s", extra)
    if len(release.ignored) > MAX_SHOWN:
        log.warning("Ignoring %d more extra keys.", len(release.ignored) - MAX_SHOWN)

    # fp32 holds the other types that a release may be saved in without loss, or nearly.
    is_half = all(release.tensor(entry).storage.dtype == "float16" for entry in release.entries)
    description = model_folder.describe(release.config, SEQ_LEN)
    plan = {"model": description, "dtype": "float16" if is_half else "float32"}
    _read_progress(folder, plan)  # before the lock's file is made
    with excp.lock(folder):
        _convert(release, folder, plan, _read_progress(folder, plan))
        if tokenizer:
            replace_file(folder / tokenizer.file_name, tokenizer.content)
        model_folder.finish(folder, description)
    sizes = " ".join(f"{key}={size}" for key, size in description.items() if key != "version")
    log.info("%s holds the model: %s.", folder, sizes)


def _convert(release: Release, folder: Path, plan: dict[str, Any], done: dict[str, Any]) -> None:
    specs, count = named_specs(release.config), release.config.layers + 3

    def record() -> None:
        replace_file(folder / IMPORT_RECORD, json.dumps(plan | {"done": done}).encode())

    record()
    for index, (number, entries) in enumerate(
        itertools.groupby(release.entries, lambda entry: entry.file), 1
    ):
        file = release.files[number]
        status = file.path.stat()
        if done.get(str(number)) == (version := [status.st_size, status.st_mtime_ns]):
            log.info("%d/%d  %s was done before.", index, count, file.path.name)
            continue
        require(not (folder / DESCRIPTION).exists(), f"{folder} already holds a model. Choose another --out.")
        for entry in entries:
            values = file.read(release.tensor(entry))
            values = values.T if entry.name.endswith("kernel") else values
            model_folder.write_weights(
                folder, entry.name, specs[entry.name], entry.layer, values, plan["dtype"]
            )
            del values  # before the next is read
        done[str(number)] = version
        record()
        log.info("%d/%d  %s, %s", index, count, file.path.name, decimal(status.st_size))


def _read_progress(folder: Path, plan: dict[str, Any]) -> dict[str, Any]:
    """The size and time of each file that is converted."""
    record = folder / IMPORT_RECORD
    if not record.exists():
        ours = {LOCK_FILE, f".{IMPORT_RECORD}.partial"}
        require(
            not folder.exists() or (folder.is_dir() and {path.name for path in folder.iterdir()} <= ours),
            f"{folder} already exists and is not an empty folder. Choose another --out.",
        )
        return {}
    try:
        stored = dict(json.loads(record.read_bytes()))
        done = dict(stored.pop("done"))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UserError(f"{record} is damaged. Remove {folder}, and import again.") from None
    require(stored == plan, f"{folder} holds an import of other sizes or --heads. Choose another --out.")
    return done


def _find_vocabulary(release: Release, given: str | os.PathLike[str] | None) -> Tokenizer | None:
    """Yandex's download puts it in a folder `vocab` beside the weights."""
    beside = [*release.folder.glob("*.sp"), *(release.folder.absolute().parent / "vocab").glob("*.sp")]
    file = given or (beside[0] if len(beside) == 1 else None)
    if file is None:
        log.warning("The model gets no vocabulary. To work with text, run this again with --vocab-file.")
        return None
    tokenizer = open_tokenizer(str(file))
    require_fits(tokenizer, release.config.vocab_size, str(file))
    return tokenizer
