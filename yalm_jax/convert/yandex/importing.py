"""Converts Yandex's release into a model folder, a tensor at a time."""

import itertools
import json
import logging
import re
from typing import Any

from rich.filesize import decimal

from yalm_jax import excp, storage
from yalm_jax.convert.yandex.release import SEQ_LEN, Release
from yalm_jax.data.tokenizer import Tokenizer, find_tokenizer, open_tokenizer, require_fits
from yalm_jax.errors import UserError, require
from yalm_jax.model.specs import named_specs
from yalm_jax.run import model_folder
from yalm_jax.run.model_folder import DESCRIPTION, IMPORT_RECORD, recorded_need
from yalm_jax.storage.file_lock import LOCK_FILE
from yalm_jax.storage.paths import Address, local_path, parse_address

MAX_SHOWN = 20
SIZES = ("layers", "hidden", "embed", "heads", "ffn", "vocab_size", "seq_len")
"""All that one release of YaLM's can differ in from another."""

log = logging.getLogger(__name__)


def import_yalm(
    source: Address,
    out: Address,
    *,
    heads: int | None = None,
    vocab_file: Address | None = None,
) -> None:
    """Converts Yandex's release into a model folder. The same call resumes it.

    Args:
      source: the local folder of layer_NN-model_00-model_states.pt files.
      out: the model folder to write.
      heads: the number of attention heads. It may be left out only for YaLM-100B.
      vocab_file: by default the one .sp file in `source`, or in the folder `vocab` beside it.

    Example:
      >>> yalm_jax.import_yalm("download/weights", "small", heads=6)
    """
    require(heads is None or heads >= 1, f"--heads must be at least 1, not {heads}.")
    release, folder = Release(local_path(source, "the release"), heads), storage.absolute(parse_address(out))
    kept = find_tokenizer(folder) if storage.is_file(f"{folder}/{IMPORT_RECORD}") else None
    tokenizer = kept if kept and vocab_file is None else _find_vocabulary(release, vocab_file)
    if kept and tokenizer:
        require(
            kept.content == tokenizer.content,
            f"{folder} already has another vocabulary. Remove its {kept.file_name}.",
        )
    learned = [extra for extra in release.ignored if re.search(r"\b(weight|bias)'$", extra)]
    require(
        not learned,
        f"{source} has weights that YaLM has no place for, so it is another kind of model: "
        f"{', '.join(learned[:MAX_SHOWN])}.",
    )
    for extra in release.ignored[:MAX_SHOWN]:
        log.warning("Ignoring the extra key in %s", extra)
    if len(release.ignored) > MAX_SHOWN:
        log.warning("Ignoring %d more extra keys.", len(release.ignored) - MAX_SHOWN)

    # fp32 holds the other types that a release may be saved in without loss, or nearly.
    is_half = all(release.tensor(entry).storage.dtype == "float16" for entry in release.entries)
    description = model_folder.describe(release.config, SEQ_LEN)
    plan = {"model": {key: description[key] for key in SIZES}, "dtype": "float16" if is_half else "float32"}
    _read_progress(folder, plan)  # before the lock's file is made
    with excp.lock(folder):
        _convert(release, folder, plan, _read_progress(folder, plan))
        if tokenizer:
            storage.write(f"{folder}/{tokenizer.file_name}", tokenizer.content)
        if recorded_need(folder) is None:
            model_folder.record_precision(folder, release.config)
        model_folder.finish(folder, description)
    sizes = " ".join(f"{key}={description[key]}" for key in SIZES)
    log.info("%s holds the model: %s.", folder, sizes)


def _convert(release: Release, folder: str, plan: dict[str, Any], done: dict[str, Any]) -> None:
    specs, count = named_specs(release.config), release.config.layers + 3

    def record() -> None:
        storage.write(f"{folder}/{IMPORT_RECORD}", json.dumps(plan | {"done": done}).encode())

    record()
    for index, (number, entries) in enumerate(
        itertools.groupby(release.entries, lambda entry: entry.file), 1
    ):
        file = release.files[number]
        status = file.path.stat()
        if done.get(str(number)) == (version := [status.st_size, status.st_mtime_ns]):
            log.info("%d/%d  %s was done before.", index, count, file.path.name)
            continue
        require(
            not storage.is_file(f"{folder}/{DESCRIPTION}"),
            f"{folder} already holds a model. Choose another --out.",
        )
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


def _read_progress(folder: str, plan: dict[str, Any]) -> dict[str, Any]:
    """The size and time of each file that is converted."""
    record = f"{folder}/{IMPORT_RECORD}"
    if not storage.is_file(record):
        ours = (LOCK_FILE, f".{IMPORT_RECORD}.partial")
        require(
            all(name.startswith(ours) for name in storage.children(folder)) and not storage.is_file(folder),
            f"{folder} already exists and is not an empty folder. Choose another --out.",
        )
        return {}
    try:
        stored = dict(json.loads(storage.read(record)))
        done = dict(stored.pop("done"))
        stored["model"] = {key: stored["model"][key] for key in SIZES}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UserError(f"{record} is damaged. Remove {folder}, and import again.") from None
    require(stored == plan, f"{folder} holds an import of other sizes or --heads. Choose another --out.")
    return done


def _find_vocabulary(release: Release, given: Address | None) -> Tokenizer | None:
    """Yandex's download puts it in a folder `vocab` beside the weights."""
    beside = [*release.folder.glob("*.sp"), *(release.folder.absolute().parent / "vocab").glob("*.sp")]
    file = given or (beside[0] if len(beside) == 1 else None)
    if file is None:
        log.warning("The model gets no vocabulary. To work with text, run this again with --vocab-file.")
        return None
    tokenizer = open_tokenizer(str(file))
    require_fits(tokenizer, release.config.vocab_size, str(file))
    return tokenizer
