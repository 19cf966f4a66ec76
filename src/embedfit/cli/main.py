"""The entry point. It builds the Typer application from the commands' option declarations, and formats its help."""

import atexit
import gc
import inspect
import io
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import MISSING, Field
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

import embedfit
from embedfit.cli.commands import COMMANDS, COMMANDS_BY_HEADING, Callback, Command
from embedfit.config.parsing import (
    get_choices,
    get_field_metadata,
    get_flags,
    get_leaf_types,
    get_option_fields,
    get_option_groups,
    strip_annotations,
    to_list,
)
from embedfit.utils.console import logger
from embedfit.utils.errors import EmbedfitError
from embedfit.utils.process import RunPaused, tune_process

MAIN_HEADINGS = ("Arguments", "Options")
_PROMINENT_SETTINGS = ("columns", "check")
"""Inherited settings that the help lists under "Options", rather than under their group."""
_METAVARS_BY_TYPE = {int: "N", float: "NUMBER", Any: "DATA", str: "TEXT"}


# Entry point


def run() -> None:
    """Run the command in a process that exists only for it.

    Garbage collection is made rare and interpreter teardown is skipped: full collections during the import of torch
    take half a second, and unloading torch takes longer.
    """
    gc.set_threshold(10_000, 10, 100)
    exit_status: int | None = None

    def exit_without_teardown() -> None:
        if exit_status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    atexit.register(exit_without_teardown)  # registered first, so the libraries' handlers run before it
    try:
        main()
    except SystemExit as system_exit:
        exit_status = int(system_exit.code or 0)
        raise


def main() -> None:
    """Run the command in `sys.argv`, and raise `SystemExit` with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # results contain users' texts, whatever the locale
    tune_process(training=False)
    app = create_app(sys.argv[1:])
    try:
        exit_status = app(prog_name="embedfit")
    except (EmbedfitError, OSError) as error:
        message = error.get_command_message() if isinstance(error, EmbedfitError) else str(error)
        print(f"error: {message}", file=sys.stderr)
        exit_status = 2
    except RunPaused as pause:
        logger.info(str(pause))
        exit_status = 128 + pause.signal
    sys.exit(exit_status)


# Declarations


def create_app(command_names: Collection[str]) -> typer.Typer:
    """Return the application. To start faster, it has the options of only the commands in `command_names`."""
    app = typer.Typer(
        cls=_MainCommand,
        help=embedfit.__doc__,
        epilog="Run 'embedfit COMMAND --help' for a command's options and examples.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_handle_global_options)
    for name, command in COMMANDS.items():
        app.command(name, cls=_Subcommand)(_build_callback(command) if name in command_names else lambda: None)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"embedfit {embedfit.__version__}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare `--version`, which its eager callback handles."""


def _build_callback(command: Command) -> Callback:
    """Wrap `command.callback` in a function whose signature declares each option, because Typer reads signatures."""

    def call(**options: Any) -> None:
        command.callback(**options)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command.callback).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    parameters += _declare_options(command)
    parameters.sort(key=lambda parameter: parameter.name == "as_json")  # --json comes last
    call.__doc__ = command.callback.__doc__
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _declare_options(command: Command) -> list[inspect.Parameter]:
    """Return a parameter for each option. Its default is None, so that `parse_options` knows what the user passed."""
    groups = get_option_groups(command.options_class)
    group_headings = {name: heading for heading, names in groups.items() for name in names}
    main_names = {*inspect.get_annotations(command.options_class), *_PROMINENT_SETTINGS, *(command.setting_names or ())}
    parameters = []
    for name, field in get_option_fields(command.options_class).items():
        if name in group_headings and command.setting_names is not None and name not in command.setting_names:
            continue
        if name in command.positional_names:
            declaration = typer.Argument(help=get_field_metadata(field).description)
        else:
            declaration = _declare_flag(field, None if name in main_names else group_headings[name])
        is_required = field.default is MISSING or name in command.required_names
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if is_required else None,
                annotation=Annotated[_to_cli_type(strip_annotations(field.type)) | None, declaration],
            )
        )
    return parameters


def _declare_flag(field: Field[Any], heading: str | None) -> Any:
    description = str(get_field_metadata(field).description)
    flags = get_flags(field)
    if bool in get_leaf_types(field.type):
        if field.default:
            description += " This is enabled by default."
        return typer.Option(f"{flags[0]}/--no-{flags[0][2:]}", help=description, rich_help_panel=heading)
    if field.default not in (None, (), MISSING):
        description += f" The default is {' and '.join(map(str, to_list(field.default)))}."
    return typer.Option(*flags, help=description, metavar=_get_metavar(field), rich_help_panel=heading)


def _get_metavar(field: Field[Any]) -> str:
    """Return the placeholder for the flag's value in the help."""
    if choices := get_choices(field.type):
        return f"{{{','.join(choices)}}}"
    return (get_field_metadata(field).extra or {})["metavar"] or _METAVARS_BY_TYPE[get_leaf_types(field.type)[0]]


def _to_cli_type(annotation: Any) -> Any:
    """Return the type that Typer parses for `annotation`. Paths and data sources are strings."""
    origin = get_origin(annotation)
    if origin is Union:
        return _to_cli_type(get_args(annotation)[0])
    if origin is Sequence:
        return list[float] if get_args(annotation)[0] is float else list[str]
    return annotation if annotation in (bool, int, float) or origin is Literal else str


# Help


class HelpEntry(NamedTuple):
    syntax: str
    description: str


def get_help_sections(parameters: Iterable[Any]) -> dict[str, list[HelpEntry]]:
    """Return the help entries of a command's Typer parameters, by heading."""
    sections: dict[str, list[HelpEntry]] = {heading: [] for heading in MAIN_HEADINGS}
    for parameter in parameters:
        if _is_positional(parameter):
            sections["Arguments"].append(HelpEntry(_format_syntax(parameter), parameter.help))
        else:
            description = f"{parameter.help} This option is required." if parameter.required else parameter.help
            heading = getattr(parameter, "rich_help_panel", None) or "Options"
            sections.setdefault(heading, []).append(HelpEntry(_format_syntax(parameter), description))
    return {heading: entries for heading, entries in sections.items() if entries}


def format_usage(parameters: Iterable[Any]) -> str:
    """Return what follows the command's name in its usage line: the positional arguments and required flags."""
    words = [
        _format_syntax(parameter) if parameter.required else f"[{_format_syntax(parameter)}]"
        for parameter in sorted(parameters, key=_is_positional, reverse=True)
        if parameter.required or _is_positional(parameter)
    ]
    return " ".join([*words, "[OPTIONS]"])


def get_summary(command: Command) -> str:
    return inspect.cleandoc(command.callback.__doc__ or "").partition("\n")[0]


def _is_positional(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _format_syntax(parameter: Any) -> str:
    if _is_positional(parameter):
        return f"{parameter.name.upper()}{'' if parameter.nargs == 1 else '...'}"
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar}"


class _MainCommand(TyperGroup):
    """Lists the commands by heading."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, commands in COMMANDS_BY_HEADING.items():
            with formatter.section(heading):
                formatter.write_dl([(command.name, get_summary(command)) for command in commands])


class _Subcommand(TyperCommand):
    """Shows the examples, and then the options by heading, with placeholders instead of Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [format_usage(self.params)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in COMMANDS[str(self.name)].examples:
                formatter.write(f"  {example}\n")  # not wrapped, so that it can be copied
        for heading, entries in get_help_sections(self.get_params(ctx)).items():
            with formatter.section(heading):
                formatter.write_dl(entries)
