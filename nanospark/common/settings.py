"""Fill a dataclass of settings from a config file and `--key=value` flags."""

import ast
import dataclasses
import difflib
import sys
import textwrap
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from nanospark.common.cli import ROOT, describe_version
from nanospark.common.errors import UserError, first_line

LARGEST = 10**15  # the upper limit of a number whose key sets none
OneOrMore = str | tuple[str, ...]  # the type of a key whose flag may be repeated
S = TypeVar("S", bound="Settings")


def setting(default: Any, help: str, low: float | None = None, high: float | None = None, section: str = "") -> Any:
    """A dataclass field with its line of help and, for a number, its inclusive range. `section` starts a heading."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "section": section})


def repeatable(help: str) -> Any:
    """A field that may be given several times, and collects the values in a tuple."""
    return dataclasses.field(default=(), metadata={"help": help, "low": None, "high": None, "repeats": True})


@dataclasses.dataclass(frozen=True)
class Settings:
    MAIN_KEYS: ClassVar[tuple[str, ...]] = ()  # --help lists these first
    UNUSED_KEYS: ClassVar[tuple[str, ...]] = ()  # inherited keys that --help leaves out

    @classmethod
    def keys(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls) if field.metadata}

    def as_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.keys()}


def parse_arguments(schema: type[S], argv: list[str], usage: str | None) -> tuple[list[str], S]:
    """The positional arguments, and the settings that the flags give."""
    positional, flags = split_flags(schema, argv, usage)
    return positional, schema(**checked(schema, flags))


def read_arguments(schema: type[S], argv: list[str]) -> Iterator[tuple[str, str, Any]]:
    """Each flag's key, text and type, however it is spelled. A positional argument has an empty key."""
    arguments = iter(argv)
    for argument in arguments:
        if not argument.startswith("--"):
            yield "", argument, str
            continue
        key, equals, text = argument[2:].partition("=")
        key = key.replace("-", "_")
        kind = field_named(schema, key, "the flags").type
        if not equals:
            text = "True" if kind is bool else next(arguments, "--")
            if text.startswith("--"):
                raise UserError(f"--{key} needs a value: write --{key}=VALUE.")
        yield key, text, kind


def split_flags(schema: type[S], argv: list[str], usage: str | None) -> tuple[list[str], dict[str, Any]]:
    if "--help" in argv or "-h" in argv:
        print(help_text(schema, usage))
        sys.exit(0)
    if "--version" in argv:
        print(describe_version())
        sys.exit(0)
    positional: list[str] = []
    flags: dict[str, Any] = {}
    for key, text, kind in read_arguments(schema, argv):
        if not key:
            positional.append(text)
            continue
        if schema.keys()[key].metadata.get("repeats"):
            flags[key] = (*flags.get(key, ()), as_utf8(text))
            continue
        value = read_value(text, kind)
        if flags.setdefault(key, value) == value:
            continue
        if kind != OneOrMore:
            raise UserError(f"--{key} is given twice, as {flags[key]!r} and as {value!r}. Leave one out.")
        flags[key] = (flags[key], value) if isinstance(flags[key], str) else (*flags[key], value)
    return positional, flags


def as_utf8(argument: str) -> str:
    """Read an argument as UTF-8, also under a locale for which Python has decoded it as ASCII."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def read_value(text: str, kind: Any) -> Any:
    """Parse a flag's value as a Python literal, unless the key takes a string."""
    if kind in (str, OneOrMore) or typing.get_origin(kind) is Literal:
        return text
    if str in options_of(kind) and not text.startswith("{"):
        return text
    try:
        return ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text  # `checked` reports the wrong type


def read_config_file(schema: type[S], path: str) -> dict[str, Any]:
    # An installed nanospark has its own copy of configs/.
    file = next(filter(Path.is_file, (Path(path), ROOT / "configs" / path.removeprefix("configs/"))), None)
    if file is None:
        raise UserError(f"there is no config file {path}. The ones in configs/ are a good start.")
    names: dict[str, Any] = {"__file__": str(file)}
    try:
        exec(compile(file.read_bytes(), path, "exec"), names)
    except Exception as error:
        raise UserError(f"{path} does not run: {type(error).__name__}: {first_line(error)}") from None
    is_helper = lambda key, value: key.startswith("_") or isinstance(value, types.ModuleType) or callable(value)  # noqa: E731
    return {field_named(schema, key, path).name: value for key, value in names.items() if not is_helper(key, value)}


def field_named(schema: type[S], key: str, where: str) -> dataclasses.Field[Any]:
    if key not in schema.keys():  # noqa: SIM118
        guess = "".join(f"Did you mean {near!r}? " for near in difflib.get_close_matches(key, schema.keys(), 1, 0.7))
        raise UserError(f"unknown key {key!r} in {where}. {guess}--help lists every key.")
    return schema.keys()[key]


def checked(schema: type[S], given: dict[str, Any]) -> dict[str, Any]:
    """The same values, each converted to its key's type, and within its range."""
    values = {}
    for key, value in given.items():
        field = schema.keys()[key]
        try:
            values[key] = value = conform(value, field.type)
        except TypeError:
            raise UserError(f"{key} must be {describe(field.type)}, not {value!r:.200}.") from None
        low, high = field.metadata["low"], field.metadata["high"] or (LARGEST if type(value) in (int, float) else None)
        if value is not None and low is not None and value < low:
            raise UserError(f"{key} must be at least {low}, not {value}.")
        if value is not None and high is not None and value > high:
            raise UserError(f"{key} must be at most {high:,}, not {value:.6g}.")
    return values


def options_of(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)


def conform(value: Any, kind: Any) -> Any:
    """Convert `value` to the type `kind`, or raise TypeError. 5e8 is accepted as an int, and a list as a tuple."""
    is_number = type(value) in (int, float) and abs(value) < 1e300
    for option in options_of(kind):
        origin, parts = typing.get_origin(option), typing.get_args(option)
        if origin is Literal and value in parts:
            return value
        if origin is tuple and isinstance(value, list | tuple):
            kinds = [parts[0]] * len(value) if parts[-1] is ... else parts
            if len(kinds) == len(value):
                return tuple(map(conform, value, kinds))
        if origin is dict and isinstance(value, dict):
            return {conform(key, parts[0]): conform(item, parts[1]) for key, item in value.items()}
        if is_number and (option is float or (option is int and value == int(value))):
            return option(value)
        if option is str and isinstance(value, Path):
            return str(value)
        if option in (str, bool, types.NoneType) and type(value) is option:
            return value
    raise TypeError


def describe(kind: Any) -> str:
    names = {int: "a whole number", float: "a number", bool: "True or False", str: "text", types.NoneType: "None"}
    words = []
    for option in options_of(kind):
        origin, parts = typing.get_origin(option), typing.get_args(option)
        if origin is Literal:
            words.append("one of " + ", ".join(parts))
        elif origin is tuple:
            words.append('a list such as \'["a", "b"]\'' if parts[0] is str else "a list of numbers such as '[1, 2]'")
        else:
            words.append('a dict such as \'{"a": 3, "b": 1}\'' if origin is dict else names[option])
    return " or ".join(words)


def help_text(schema: type[S], usage: str | None) -> str:
    def line(field: dataclasses.Field[Any]) -> str:
        choices = f" ({describe(field.type)})" if typing.get_origin(field.type) is Literal else ""
        choices += f" (at most {field.metadata['high']:,})" if field.metadata["high"] else ""
        return f"  {f'--{field.name}={field.default!r}':<38} {field.metadata['help']}{choices}"

    lines = [textwrap.dedent(usage or "").strip(), "", "Keys, with their defaults:"]
    if schema.MAIN_KEYS:
        lines.append("\nMost runs need only these")
    lines += [line(schema.keys()[key]) for key in schema.MAIN_KEYS]
    for key, field in schema.keys().items():
        if field.metadata.get("section"):
            lines.append(f"\n{field.metadata['section']}")
        if key not in schema.MAIN_KEYS + schema.UNUSED_KEYS:
            lines.append(line(field))
    return "\n".join(lines)
