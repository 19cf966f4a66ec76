"""Turn a call's arguments into a validated options object.

This module inspects the option declarations, validates values, reads recipes, and gives the public functions their
signatures. It also rewrites the flags in error messages as keyword arguments for Python callers.
"""

import difflib
import inspect
import math
import numbers
import os
import re
import shlex
import tomllib
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, Field, fields
from functools import wraps
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Concatenate, Union, get_args, get_origin

import msgspec
import tomli_w
from msgspec import Meta

import embedfit
from embedfit.config.arguments import ArgumentGroup, get_explicit_names, record_explicit_names
from embedfit.utils.errors import EmbedfitError, InputError
from embedfit.utils.files import PathLike, decode_lines, resolve_reference
from embedfit.utils.migrations import migrate_recipe_1, migrate_recipe_2

RECIPE_FORMAT = 3
"""Runs of release 0.1.0 wrote format 1 and runs of 0.2.0 format 2, both without a `format` key."""

_RESOLVED_KEYS = frozenset({
    "symmetric", "equivalents", "same", "long", "deterministic", "ties", "gain", "seed", "schedule", "warmup",
    "weight_decay", "epsilon", "clip", "dropout", "temperature", "lora_rank", "lora_dropout", "memory_tokens",
    "activation_checkpointing",
})  # fmt: skip
"""Keys that those releases wrote into every training run's recipe, and by which such a recipe is recognized."""

_MAPPING_OPTIONS = ("columns", "labels", "text_columns")
"""Options that accept a mapping in Python, in place of `key=value,key=value`."""

_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_DURATION_TERM = r"(\d+(?:[.,]\d+)?)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
_THOUSANDS_SEPARATOR = r"\d,\d{3}"

_QUOTED_TEXT = r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|`[^`\n]*`)(?!\w)"""
_UNTIL_END_OF_CLAUSE = rf"(?:{_QUOTED_TEXT}|(?![.,;]\s).)*+"
_FLAG = r"(?<![^\s(])(?P<flag>--[a-z][a-z0-9-]*+)(?![\w/\\=]|\.\w)"
_NEXT_SHELL_WORD = r"""(?: (?P<value>(?:'[^'\n]*'|"'")+|\w(?:[\w@%+=:,./-]*[\w+=/])?))?"""
"""A word as `shlex.quote` writes it, without the punctuation that ends a sentence."""
_NUMBER = r"\d+(?:\.\d+)?(?:e-?\d+)?"


# Public functions


def bind_options[**P, Options, Result](
    options_class: Callable[P, Options],
) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Give a function of one options object the signature of `options_class`, for callers, type checkers and `help`."""

    def decorate(function: Callable[[Options], Result]) -> Callable[P, Result]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            with translate_flags(options_class, [*args, *kwargs.values()]):
                return function(parse_options(options_class, *args, **kwargs))

        _publish_signature(call, options_class, [])
        return call

    return decorate


def bind_method_options[**P, Options, Instance](
    options_class: Callable[P, Options],
) -> Callable[[Callable[[Instance, Options], None]], Callable[Concatenate[Instance, P], None]]:
    """Do what `bind_options` does, for an `__init__` method."""

    def decorate(method: Callable[[Instance, Options], None]) -> Callable[Concatenate[Instance, P], None]:
        @wraps(method)
        def call(self: Instance, /, *args: P.args, **kwargs: P.kwargs) -> None:
            with translate_flags(options_class, [*args, *kwargs.values()]):
                method(self, parse_options(options_class, *args, **kwargs))

        _publish_signature(call, options_class, [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)])
        return call

    return decorate


def _publish_signature(function: Any, options_class: Any, leading_parameters: list[inspect.Parameter]) -> None:
    """Set the signature, the annotations and the docstring's `Args` section of `function`."""
    parameters = list(leading_parameters)
    docstring_lines = [inspect.cleandoc(function.__doc__ or ""), "", "Args:"]
    for name, field in get_option_fields(options_class).items():
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if field.default is MISSING else field.default,
                annotation=strip_annotations(field.type),
            )
        )
        docstring_lines.append(f"    {name}: {get_field_metadata(field).description}")
    return_type = function.__annotations__["return"]
    function.__signature__ = inspect.Signature(parameters, return_annotation=return_type)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    function.__annotations__["return"] = return_type
    function.__doc__ = "\n".join(docstring_lines)


def parse_options[Options](options_class: Callable[..., Options], /, *args: Any, **kwargs: Any) -> Options:
    """Validate every option, apply the recipe, and record which options the caller passed.

    An option that is None counts as not passed.
    """
    option_fields = get_option_fields(options_class)
    _reject_unknown_names(kwargs, option_fields)
    arguments = inspect.signature(options_class).bind(*args, **kwargs).arguments
    explicit_values = {
        name: validate_option(option_fields[name], value) for name, value in arguments.items() if value is not None
    }
    for name, field in option_fields.items():
        if field.default is MISSING and name not in explicit_values:
            with _attribute_errors_to(name):
                raise InputError(f"{name} is required, and cannot be None.")
    recipe = read_recipe(explicit_values["recipe"]) if "recipe" in explicit_values else {}
    _reject_unknown_names(recipe, ["model", *get_setting_fields(options_class)])
    if "model" in explicit_values:
        recipe.pop("revision", None)  # the recipe's revision belongs to the recipe's model
    recipe_values = {
        name: validate_option(option_fields[name], value)
        for name, value in recipe.items()
        if name not in explicit_values
    }
    return record_explicit_names(options_class(**recipe_values, **explicit_values), explicit_values)


def _reject_unknown_names(names: Iterable[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            close_matches = difflib.get_close_matches(name, valid_names, 1)
            hint = f"Did you mean {close_matches[0]}?" if close_matches else f"Valid names: {', '.join(valid_names)}."
            raise InputError(f"{name} is not a setting of this command. {hint}")


# Option declarations


def get_option_groups(options_class: Any) -> dict[str, list[str]]:
    """Return the setting names of each inherited group, by its heading. The class may redeclare some of them."""
    groups = [group for group in options_class.__mro__ if ArgumentGroup in group.__bases__]
    return {str(group.__doc__): list(inspect.get_annotations(group)) for group in groups}


def get_option_fields(options_class: Any) -> dict[str, Field[Any]]:
    """Return the fields that the class itself declares, followed by those of each inherited group."""
    init_fields = {field.name: field for field in fields(options_class) if field.init}
    names = [*inspect.get_annotations(options_class), *_iter_setting_names(options_class)]
    return {name: init_fields[name] for name in names if name in init_fields}


def get_setting_fields(options_class: Any) -> dict[str, Field[Any]]:
    """Return the fields that belong to a group. These are the settings that a recipe may contain."""
    option_fields = get_option_fields(options_class)
    return {name: option_fields[name] for name in _iter_setting_names(options_class) if name in option_fields}


def _iter_setting_names(options_class: Any) -> Iterator[str]:
    for names in get_option_groups(options_class).values():
        yield from names


def get_field_metadata(field: Field[Any]) -> Meta:
    """Return what `describe_option` declared for `field`."""
    metadata: Meta = field.type.__metadata__[-1]  # type: ignore[union-attr]
    return metadata


def get_flags(field: Field[Any]) -> Sequence[str]:
    """Return the command-line flags of `field`, with the long one first."""
    return (get_field_metadata(field).extra or {})["flags"] or [f"--{field.name.replace('_', '-')}"]


def get_leaf_types(annotation: Any) -> list[Any]:
    """Flatten the unions, sequences and literals of an annotation."""
    type_arguments = get_args(annotation)
    if not type_arguments or annotation == os.PathLike[str]:
        return [annotation]
    return [leaf for argument in type_arguments for leaf in get_leaf_types(argument)]


def get_choices(annotation: Any) -> list[str]:
    """Return the distinct `Literal` values in an annotation."""
    return list(dict.fromkeys(leaf for leaf in get_leaf_types(annotation) if isinstance(leaf, str)))


def strip_annotations(annotation: Any) -> Any:
    """Return a type without its bounds and help metadata."""
    origin = get_origin(annotation)
    type_arguments = tuple(map(strip_annotations, get_args(annotation)))
    if origin is Annotated:
        return type_arguments[0]
    if origin in (Union, types.UnionType):
        return Union[type_arguments]  # noqa: UP007
    return Sequence[type_arguments[0]] if origin is Sequence else annotation  # type: ignore[valid-type]


# Option values


def get_explicit_options(options: Any) -> dict[str, Any]:
    """Return the options that the caller passed, whatever their values, and those that a recipe or code changed."""
    explicit_names = get_explicit_names(options)
    return {
        name: getattr(options, name)
        for name, field in get_option_fields(type(options)).items()
        if name in explicit_names or not _is_default(field, getattr(options, name))
    }


def _is_default(field: Field[Any], value: Any) -> bool:
    # The type is checked first, because `==` is elementwise for arrays and data frames.
    return isinstance(value, str | int | float | tuple | None) and value == field.default


def flatten_settings(*groups: Any) -> dict[str, Any]:
    """Return the settings of `groups` that are not None, as the built-in types that a recipe stores."""
    values = {name: value for group in groups for name, value in msgspec.to_builtins(group).items()}
    return {name: value for name, value in values.items() if value is not None}


def to_list(value: Any) -> list[Any]:
    """Return the items of an option that accepts either one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_seconds(duration: str | float) -> float:
    """Return a duration in seconds. A number is seconds already, but a string needs a unit: it might mean minutes."""
    if not isinstance(duration, str):
        return duration
    text = duration.strip().lower()
    if re.search(_THOUSANDS_SEPARATOR, text):
        raise InputError(f"--time {duration!r} is ambiguous: the comma may be a thousands or a decimal separator.")
    seconds = sum(
        float(amount.replace(",", ".")) * _SECONDS_PER_UNIT[unit[0]]
        for amount, unit in re.findall(_DURATION_TERM, text)
    )
    if not 0 < seconds < math.inf or not re.fullmatch(f"(?:{_DURATION_TERM})+", text):
        raise InputError(f"--time cannot be {duration!r}. Pass a duration with a unit, such as 90s, 10m or 1h30m.")
    return seconds


def validate_option(field: Field[Any], value: Any) -> Any:
    """Return `value` converted to the type of `field`, or raise `InputError`."""
    label = get_flags(field)[0] if field.kw_only else field.name
    leaf_types = get_leaf_types(field.type)
    items = to_list(value)
    with _attribute_errors_to(field.name):
        if Any in leaf_types:  # in-memory data is validated by its reader
            require_utf8(label, items if _accepts_sequence(field) else [value])
            return value
        require_utf8(label, items)
        if os.PathLike[str] in leaf_types:
            _convert_value(label, _to_builtin(value), list[str] | str if _accepts_sequence(field) else str)
            return value

        if field.name in _MAPPING_OPTIONS and isinstance(value, Mapping):
            value = ",".join(f"{key}={item}" for key, item in value.items())
        value = _to_builtin(value)
        if any(isinstance(item, float) and not math.isfinite(item) for item in map(_to_builtin, items)):
            raise InputError(f"{label} cannot be {value!r}: Expected a finite number.")
        if isinstance(field.default, tuple):
            return tuple(_convert_value(label, [value] if isinstance(value, str | int | float) else value, field.type))
        return _convert_value(label, value, field.type)


def require_utf8(option_name: str, values: Iterable[object]) -> None:
    """Reject strings and paths with surrogates, which is how Python decodes invalid bytes in `sys.argv`."""
    for value in values:
        if isinstance(value, str | os.PathLike):
            try:
                os.fsdecode(value).encode()
            except UnicodeEncodeError as error:
                # The value is not printed, because a URL may contain a password.
                raise InputError(f"{option_name} is not valid UTF-8 at character {error.start + 1}.") from None


def _convert_value(label: str, value: Any, expected_type: Any) -> Any:
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        choices = get_choices(expected_type)
        hint = f" Use one of {', '.join(map(repr, choices))}." if choices else ""
        raise InputError(f"{label} cannot be {value!r}: {error}.{hint}") from None


def _to_builtin(value: Any) -> Any:
    """Convert paths and NumPy numbers to the built-in types that msgspec accepts."""
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _accepts_sequence(field: Field[Any]) -> bool:
    annotation = get_args(field.type)[0]
    return any(get_origin(member) is Sequence for member in (annotation, *get_args(annotation)))


# Recipes


def serialize_recipe(settings: Mapping[str, Any]) -> str:
    """Return the TOML text of a recipe in the current format."""
    return tomli_w.dumps({"format": RECIPE_FORMAT, **settings})


def read_recipe(recipe: PathLike) -> dict[str, Any]:
    """Return the settings of a built-in recipe or a TOML file."""
    builtin_recipes = {file.name.removesuffix(".toml"): file for file in (files("embedfit") / "recipes").iterdir()}
    recipe_file = builtin_recipes.get(str(recipe)) or Path(recipe)
    if not recipe_file.is_file():
        raise InputError(
            f"No recipe {recipe} exists. Pass --recipe a TOML file or one of: {', '.join(sorted(builtin_recipes))}."
        )
    try:
        settings = tomllib.loads("".join(decode_lines(recipe_file.read_bytes(), str(recipe))))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{recipe} is not valid TOML: {error}.") from None
    _migrate_recipe(settings, recipe)
    # A run's recipe refers to a local model by a path relative to the run directory.
    model = settings.get("model")
    recipe_directory = Path(recipe).parent
    if isinstance(model, list):
        settings["model"] = [resolve_reference(recipe_directory, str(name)) for name in model]
    elif model is not None and str(recipe) not in builtin_recipes:
        settings["model"] = resolve_reference(recipe_directory, str(model))
    return settings


def _migrate_recipe(settings: dict[str, Any], recipe: PathLike) -> None:
    """Remove `format` from `settings`, and add the settings that reproduce the behavior of that format's release."""
    inferred_format = RECIPE_FORMAT
    if settings.keys() >= _RESOLVED_KEYS:
        inferred_format = 2 if "carve" in settings else 1
    version = settings.pop("format", inferred_format)
    if type(version) is not int or version < 1:
        raise InputError(f"{recipe} has format = {version!r}. Expected an integer from 1 to {RECIPE_FORMAT}.")
    if version > RECIPE_FORMAT:
        raise InputError(f"{recipe} has format {version}; this release reads up to {RECIPE_FORMAT}. Upgrade embedfit.")
    for migrate in (migrate_recipe_1, migrate_recipe_2)[version - 1 :]:
        migrate(settings)


# Errors


@contextmanager
def _attribute_errors_to(option_name: str) -> Iterator[None]:
    """Set `error.options`, which `translate_flags` cannot derive from the message for a positional parameter."""
    try:
        yield
    except InputError as error:
        error.options = (option_name,)
        raise


@contextmanager
def translate_flags(options_class: Callable[..., object], argument_values: Iterable[object] = ()) -> Iterator[None]:
    """Rewrite the flags in an `EmbedfitError` as keyword arguments of `options_class`, and set `error.options`.

    Quoted text, `embedfit` command lines and the caller's `argument_values` stay verbatim, as do the flags of other
    commands. The command prints the original message. This context manager also works as a decorator.
    """
    try:
        yield
    except EmbedfitError as error:
        _rewrite_error(error, get_option_fields(options_class), argument_values)
        raise


def _rewrite_error(
    error: EmbedfitError, option_fields: dict[str, Field[Any]], argument_values: Iterable[object]
) -> None:
    message = error.get_command_message()  # a nested public function may have rewritten `str(error)` already
    option_names = [name for name in error.options if name in option_fields]
    fields_by_flag = {get_flags(field)[0]: field for field in option_fields.values()}
    fields_by_flag |= {f"--no-{flag[2:]}": field for flag, field in fields_by_flag.items() if _is_boolean(field)}

    def replace_match(match: re.Match[str]) -> str:
        field = fields_by_flag.get(match["flag"])
        if field is None:
            return match[0]
        option_names.append(field.name)
        return _format_keyword(field, match["flag"], match["value"])

    command_line = rf"\bembedfit (?:{'|'.join(embedfit.__all__)}) {_UNTIL_END_OF_CLAUSE}"
    verbatim_patterns = [*map(re.escape, _find_echoed_values(message, argument_values)), _QUOTED_TEXT, command_line]
    python_message = re.sub("|".join([*verbatim_patterns, _FLAG + _NEXT_SHELL_WORD]), replace_match, message)
    error.set_python_message(python_message, tuple(dict.fromkeys(option_names)))


def _find_echoed_values(message: str, argument_values: Iterable[object]) -> list[str]:
    """Return the caller's strings and paths that occur in `message` and might contain a flag, longest first."""
    items = (item for value in argument_values for item in to_list(value))
    texts = {os.fsdecode(item) for item in items if isinstance(item, str | os.PathLike)}
    return sorted((text for text in texts if re.search("--[a-z]", text) and text in message), key=len, reverse=True)


def _format_keyword(field: Field[Any], flag: str, next_word: str | None) -> str:
    """Return the Python spelling of `flag`. `next_word` follows it in the message, and is either its value or prose."""
    suffix = "" if next_word is None else f" {next_word}"
    if _is_boolean(field):
        return f"`{field.name}={flag == get_flags(field)[0]}`{suffix}"
    if next_word is not None:
        if re.fullmatch(_NUMBER, next_word) and {int, float} & set(get_leaf_types(strip_annotations(field.type))):
            return f"`{field.name}={next_word}`"
        is_mapping = field.name in _MAPPING_OPTIONS and "=" in next_word
        if is_mapping or next_word in get_choices(field.type) or (field.name, next_word) == ("device", "cpu"):
            return f"`{field.name}={shlex.split(next_word)[0]!r}`"
    return f"`{field.name}`{suffix}"


def _is_boolean(field: Field[Any]) -> bool:
    return bool in get_leaf_types(field.type)
