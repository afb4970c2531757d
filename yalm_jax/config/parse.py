"""Reads YAML and `key=value` overrides into a `Config`.

YAML supplies only the structure. Each scalar is read as the type of its key, so `1e-4` is a number and
a folder named `007` keeps its name.
"""

import contextlib
import dataclasses
import decimal
import difflib
import json
import math
import os
import re
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from yalm_jax.config.schema import Config
from yalm_jax.config.transfer import transferred
from yalm_jax.data.registered import is_registered
from yalm_jax.errors import UserError, require
from yalm_jax.storage.paths import require_known

LAST_LAUNCH = "last-launch.yaml"
"""The trainer's own copy of the config, which marks a folder as a run."""
MAX_BYTES = 1 << 20
MAX_OWN_BYTES = 1 << 24
"""Of a config that `dump_config` wrote, which spells out all that its sources had in short."""
MAX_DEPTH = 16
MAX_FILES = 16
MAX_INTEGER = 1 << 53
MIN_SIMILARITY = 0.6
RETIRED_KEYS = {
    "data.learn_starts": "A new run always learns how documents start, and a resumed one goes on as it was.",
    "init.needs_fp32": "The run records that by itself.",
}
"""A removed key goes here. It is passed over in the configs that runs wrote, and refused elsewhere."""
BUDGETS = "tokens", "epochs"
"""The keys that set `steps`."""
_NULLS = ("", "~", "null", "none")
_SPACING = re.compile(r"^[ \xa0-]+|[:,][ \xa0]+|\xa0#", re.MULTILINE)
"""Where a no-break space stands for a plain one, as it does in text that was copied from a web page."""
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Reads a file or a shipped config by name, under overrides: further configs, or key=value."""
    file = _find(str(source), Path())
    config = _compose(file, overrides, continues=False)
    if config.init.path:
        config = _compose(file, overrides, continues=True)
    # Here and not in the schema, because a stored config must open wherever its paths have gone.
    require_known("run_dir", config.run_dir)
    require_known("init.path", config.init.path or "")
    paths = [("data.path", config.data.path or "")]
    paths += [("A source's path", source.path) for source in config.data.sources]
    paths += [("A set's path", one.path) for one in config.eval.sets]
    for key, path in paths:
        if not is_registered(path):
            require_known(key, path)
    dump_config(config)  # it refuses one that a run could not read back
    return transferred(config)


def _compose(file: Path, overrides: Sequence[str], continues: bool) -> Config:
    values = _merge({"run_dir": f"runs/{file.stem}"}, _read_extended(file, continues))
    # A run's own config means the folder that it lies in, wherever that was moved or copied to.
    own = file.with_name(LAST_LAUNCH)
    if own.is_file() and _read_yaml(own).get("run_dir") == values["run_dir"]:
        values["run_dir"] = str(file.parent)
    for override in overrides:
        if "=" not in override and (override.lower() in shipped_configs() or os.path.isfile(override)):
            values = _merge(values, _read_extended(_find(override, Path()), continues))
        else:
            _apply(override, values)
    config = _convert(values, Config, "")
    given = {
        f"{name}.{key}" for name, section in values.items() if isinstance(section, dict) for key in section
    }
    return dataclasses.replace(config, given=frozenset({*values, *given})).with_budget()


def parse_config(content: bytes, source: str) -> Config:
    """Reads a config that `dump_config` wrote."""
    return _convert(_without_retired(parse_values(content, source)), Config, "")


def parse_values(content: bytes, source: str) -> dict[str, Any]:
    """The sections and keys of a config that any release wrote, with each value as text."""
    return _as_mapping(content, source, MAX_OWN_BYTES)


def config_from_values(values: dict[str, Any]) -> Config:
    """Reads some keys of a config from a stored record, whose own schema has checked them.

    A key that the record lacks takes its default, and one that `Config` lacks is passed over.
    """

    def as_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_text(inner) for key, inner in value.items()}
        return list(map(as_text, value)) if isinstance(value, list | tuple) else str(value)

    return _convert(_only_known(as_text(values), Config), Config, "")


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """A config that is already loaded, with some settings as key=value."""
    values = parse_values(dump_config(config).encode(), "The config")
    for override in overrides:
        _apply(override, values)
    return _convert(values, Config, "")


def config_values(config: Config) -> dict[str, Any]:
    """A config's sections and keys, as JSON or YAML can carry them."""
    keys = _keys(Config)
    return {key: value for key, value in dataclasses.asdict(config).items() if key in keys}


def _only_known(value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is tuple:
        return [_only_known(item, typing.get_args(kind)[0]) for item in value]
    if dataclasses.is_dataclass(kind):
        return {key: _only_known(value[key], inner) for key, inner in _keys(kind).items() if key in value}
    return value


def _without_retired(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if prefix + key not in RETIRED_KEYS}
    if prefix:  # configs have one level of sections
        return kept
    return {
        key: _without_retired(value, f"{key}.") if isinstance(value, dict) else value
        for key, value in kept.items()
    }


def _keys(section: Any) -> dict[str, Any]:
    """The type of each of a section's keys. A field that is not compared is no key."""
    hints = typing.get_type_hints(section)
    return {field.name: hints[field.name] for field in dataclasses.fields(section) if field.compare}


def _find(source: str, beside: Path) -> Path:
    file, shipped = beside / os.path.expanduser(source), shipped_configs()
    if os.path.isfile(file):
        return file
    require(
        source.lower() in shipped or not os.path.isfile(file / "config.yaml"),
        f"{source} is a folder. To resume a run, give {os.path.join(source, 'config.yaml')}.",
    )
    require(
        source.lower() in shipped, f"{source} is neither a file nor a shipped config ({', '.join(shipped)})."
    )
    return shipped[source.lower()]


def _read_extended(file: Path, continues: bool, read: list[Path] | None = None) -> dict[str, Any]:
    """A file's values, over those of the configs that it `extends`.

    A run that `continues` a model may set its rotary frequencies anew. But those of a shipped config belong
    to that config's own model, and would spoil any other.
    """
    read = [] if read is None else read
    read.append(file)
    require(len(read) <= MAX_FILES, f"{read[0]} extends itself, or more than {MAX_FILES} configs in all.")
    values, merged = _read_yaml(file), dict[str, Any]()
    if "version" in values:  # as in every config that a run has written
        values = _without_retired(values)
    if continues and "model" in values and file in shipped_configs().values():
        values["model"] = {key: value for key, value in values["model"].items() if "rotary" not in key}
    if len(lengths := _lengths_in(values)) > 1 and file.name != LAST_LAUNCH:
        raise UserError(
            f"{file} gives both {lengths[0]} and {lengths[1]}, but either sets the run's length. "
            "Remove one of them."
        )
    for base in _convert(values.pop("extends", []), tuple[str, ...], "extends"):
        merged = _merge(merged, _read_extended(_find(base, file.parent), continues, read))
    return _merge(merged, values)


def _merge(base: Any, over: Any) -> Any:
    """Sections are merged key by key. Anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    # Configs have one level of sections, and going deeper would let YAML's aliases multiply the work.
    both = {
        key
        for key in base.keys() & over.keys()
        if isinstance(base[key], dict) and isinstance(over[key], dict)
    }
    if _lengths_in(over):
        base = {key: value for key, value in base.items() if key not in BUDGETS}
    return base | over | {key: base[key] | over[key] for key in both}


def _lengths_in(values: dict[str, Any]) -> list[str]:
    """The keys by which these values set the run's length. Such a key replaces any earlier budget."""
    return [key for key in ("steps", *BUDGETS) if key in values and not _is_null(values[key])]


def _is_null(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in _NULLS


def _read_yaml(file: Path) -> dict[str, Any]:
    limit = MAX_OWN_BYTES if file.with_name(LAST_LAUNCH).is_file() else MAX_BYTES
    with file.open("rb") as stream:
        return _as_mapping(stream.read(limit + 1), str(file), limit)


def _as_mapping(content: bytes, source: str, limit: int) -> dict[str, Any]:
    require(len(content) <= limit, f"{source} is larger than {limit} bytes, too large for a config.")
    require(content.strip(), f"{source} is empty. It must hold lines of `key: value`.")
    values = _parse(content, source) or {}
    require(isinstance(values, dict), f"{source} must hold lines of `key: value`.")
    return values


def dump_config(config: Config, to_edit: bool = False) -> str:
    """Writes a config as YAML. One `to_edit` leaves out the `steps` that follow from `tokens`."""
    values = config_values(config)
    if to_edit and config.tokens:
        del values["steps"]
    # Unusual spaces and line breaks in a path would not be read back, unless they are escaped.
    is_plain = json.dumps(values, ensure_ascii=False).isprintable()
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=is_plain, default_flow_style=None)
    require(
        len(text.encode()) <= MAX_OWN_BYTES,
        f"Written out in full, the config is larger than {MAX_OWN_BYTES} bytes. Shorten data.schedule.",
    )
    return text


def show_value(value: Any) -> str:
    """A key's value, as an override would give it. A float is cut to six digits."""
    if isinstance(value, float):
        value = float(f"{value:.6g}")
    return value if isinstance(value, str) else json.dumps(value, default=vars, ensure_ascii=False)


def flatten_config(section: Any, prefix: str = "") -> dict[str, Any]:
    """Every dotted key with its value."""
    if not dataclasses.is_dataclass(section):
        return {prefix.rstrip("."): section}
    parts = (flatten_config(getattr(section, name), f"{prefix}{name}.") for name in _keys(type(section)))
    return {key: value for part in parts for key, value in part.items()}


class _Loader(yaml.BaseLoader):
    """Makes only strings, lists and dicts. Keys ignore case, and may be dotted."""

    depth = 0

    def __init__(self, text: bytes | str) -> None:
        super().__init__(text)  # which decodes all of it
        self.buffer: str = _SPACING.sub(lambda found: found[0].replace("\xa0", " "), self.buffer)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"it nests deeper than {MAX_DEPTH}", problem_mark=self.get_mark()
            )
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = self.construct_scalar(key_node).strip().lower()
            section, name = _descend(mapping, key)
            if name in section:
                raise yaml.MarkedYAMLError(problem=f"{key} is given twice", problem_mark=key_node.start_mark)
            section[name] = self.construct_object(value_node, deep)
        return mapping


def _parse(text: bytes | str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UserError(f"{source}{line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def _descend(values: dict[str, Any], dotted: str) -> tuple[dict[str, Any], str]:
    """The section that holds a dotted key, made if need be, and the key's last part."""
    *sections, name = dotted.split(".")
    for section in sections:
        current = values.get(section) or {}
        require(
            isinstance(current, dict),
            f"{section} has no keys, so {dotted} cannot be set. Set {section} whole.",
        )
        values[section] = dict(current)  # a copy, since a YAML alias may share it
        values = values[section]
    return values, name


def _apply(override: str, values: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    require(
        equals and key.strip(),
        f"Cannot read {override!r}. Write overrides as key=value, as in steps=100, or name a config.",
    )
    key = key.strip().lower()
    # A path may hold YAML's punctuation.
    is_text = key in ("run_dir", "data.path", "data.tokenizer", "init.path")
    value: Any = _parse(text, key) if not is_text and text.lstrip()[:1] in ("[", "{") else text
    section, name = _descend(values, key)
    section[name] = _merge(section.get(name), value)
    if _lengths_in({key: value}):
        for budget in set(BUDGETS) - {key}:
            values.pop(budget, None)


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    is_null = _is_null(value)
    if dataclasses.is_dataclass(kind):
        return _convert_section({} if is_null else value, kind, key)
    if origin in (types.UnionType, typing.Union):
        words = [word for choice in arguments[1:] for word in typing.get_args(choice)]  # such as auto
        if isinstance(value, str) and value.strip().lower() in words:
            return value.strip().lower()
        return None if is_null and type(None) in arguments else _convert(value, arguments[0], key)
    if origin is dict:
        require(is_null or isinstance(value, dict), f"{key} is a section, as in {key}.name=value.")
        options = {} if is_null else value
        return {name: _convert_option(option, f"{key}.{name}") for name, option in options.items()}
    if origin is tuple:
        items = [] if is_null else value if isinstance(value, list) else [value]
        return tuple(_convert(item, arguments[0], f"{key}[{index}]") for index, item in enumerate(items))

    require(isinstance(value, str), f"{key} takes one value, not a list or a section.")
    word = value.strip().lower()
    if origin is typing.Literal:
        require(word in arguments, f"{key} must be one of {', '.join(arguments)}, not {value!r}.")
        return word
    if kind is bool:
        require(word in _BOOLEANS, f"{key} must be true or false, not {value!r}.")
        return _BOOLEANS[word]
    if kind is str:
        require(word and "\0" not in value, f"{key} must not be empty or hold a NUL.")
        return value
    return _convert_number(word, kind, key)


def _convert_option(value: Any, key: str, may_be_list: bool = True) -> Any:
    """An option of a user's own part. Only its code knows the type, so the spelling decides."""
    if may_be_list and isinstance(value, list):
        return [_convert_option(item, key, may_be_list=False) for item in value]
    require(isinstance(value, str), f"{key} takes one value, or a list of such.")
    word = value.strip().lower()
    if word in _NULLS:
        return None
    if word in ("true", "false"):
        return word == "true"
    with contextlib.suppress(ValueError):
        return int(word)
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(word)):
            return number
    return value


def _convert_number(word: str, kind: type, key: str) -> int | float:
    try:
        number = float(decimal.Decimal(word))
    except (decimal.InvalidOperation, ValueError):
        number = math.nan
    require(abs(number) <= MAX_INTEGER, f"{key} must be a number such as 128, 0.5 or 1e-4, not {word!r}.")
    require(kind is float or number.is_integer(), f"{key} must be a whole number, not {word!r}.")
    return kind(number)


def _convert_section(values: Any, kind: Any, key: str) -> Any:
    hints, prefix = _keys(kind), f"{key}." if key else ""
    require(
        isinstance(values, dict), f"{key} is a section. Set its keys: {', '.join(prefix + n for n in hints)}."
    )
    for name, value in values.items():
        if name not in hints:
            unknown = prefix + name + (f".{next(iter(value))}" if isinstance(value, dict) and value else "")
            require(
                unknown not in RETIRED_KEYS, f"Remove {unknown}, which is no key. {RETIRED_KEYS.get(unknown)}"
            )
            raise UserError(f"Unknown key {unknown}. {_suggestion(unknown, [prefix + n for n in hints])}")
    for field in dataclasses.fields(kind):
        is_needed = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        require(field.name in values or not is_needed, f"{prefix}{field.name} is missing.")
    return kind(**{name: _convert(value, hints[name], prefix + name) for name, value in values.items()})


def _suggestion(unknown: str, neighbours: list[str]) -> str:
    # Other trainers' names for these settings are spelled nothing like ours.
    unknown = unknown.replace("learning_rate", "lr").replace("optimizer.schedule", "optimizer.decay")
    known = [*flatten_config(Config()), *neighbours]

    def similarities(candidate: str) -> Iterator[float]:
        yield difflib.SequenceMatcher(None, unknown, candidate).ratio()
        # The right name in the wrong section is nearly as close.
        yield 0.9 * difflib.SequenceMatcher(None, unknown.split(".")[-1], candidate.split(".")[-1]).ratio()

    nearest = max(known, key=lambda candidate: sorted(similarities(candidate), reverse=True))
    if max(similarities(nearest)) < MIN_SIMILARITY:
        return f"The keys there are {', '.join(neighbours)}."
    return f"Did you mean {nearest}?"
