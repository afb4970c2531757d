"""Describes the public surface. Run as a script on a release, it prints that release's frozen record."""

import dataclasses
import inspect
import json

import typer

import yalm_jax
from yalm_jax import excp
from yalm_jax.cli import app


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    return [
        [name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for name, one in inspect.signature(function).parameters.items()
    ]


def callables():
    model = inspect.signature(yalm_jax.load).return_annotation
    functions = {name: getattr(yalm_jax, name) for name in yalm_jax.__all__ if name != "excp"}
    functions |= {f"excp.{name}": getattr(excp, name) for name in excp.__all__ if "Error" not in name}
    functions |= {
        f"load().{name}": getattr(model, name)
        for name in ("__call__", "encode", "decode", "generate", "stream")
    }
    functions["excp.Normal()"] = excp.Normal.__call__
    return {name: parameters(function) for name, function in functions.items()}


def commands(command=None, name="yalm"):
    """Each command's positional arguments in order, and each of its flags with its default."""
    command = command or typer.main.get_command(app)
    if hasattr(command, "commands"):
        parts = (commands(inner, f"{name} {word}") for word, inner in command.commands.items())
        return {key: value for part in parts for key, value in part.items()}
    flags = [one for one in command.params if one.param_type_name == "option"]
    return {
        name: {
            "arguments": [[one.required, one.nargs] for one in command.params if one not in flags],
            "flags": {
                spelling: {
                    "required": one.required,
                    "takes_value": not one.is_flag,
                    "default": str(one.default),
                }
                for one in flags
                for spelling in one.opts + one.secondary_opts
            },
        }
    }


def config_keys(config):
    def flatten(value, key):
        if not isinstance(value, dict):
            return {key[1:]: list(value) if isinstance(value, tuple) else value}
        return {k: v for name, inner in value.items() for k, v in flatten(inner, f"{key}.{name}").items()}

    return flatten(dataclasses.asdict(config), "")


if __name__ == "__main__":
    from yalm_jax.config.parse import shipped_configs
    from yalm_jax.config.schema import Config

    surface = {
        "callables": callables(),
        "commands": commands(),
        "config_keys": config_keys(Config()),
        "configs": list(shipped_configs()),
        "harness": parameters(yalm_jax.HarnessModel),
    }
    print(json.dumps(surface))
