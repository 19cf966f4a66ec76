"""The flags and help text that are built from the option declarations."""

import inspect
import re
import shlex
from dataclasses import replace

import pytest

import embedfit
from embedfit.cli.commands import COMMANDS
from embedfit.config.parsing import get_field_metadata, get_option_fields, parse_options


def read_help(cli, *arguments):
    status, output, _ = cli(*arguments, "--help")
    assert status == 0
    return output


def test_main_help_lists_every_command_with_everyday_commands_first(cli):
    help_text = read_help(cli)
    command_names = re.findall(r"^  ([a-z]+)  +[A-Z].*\.$", help_text, re.MULTILINE)
    assert re.findall(r"^(\w+) commands:$", help_text, re.MULTILINE)[0] == "Everyday"
    assert command_names[:2] == ["demo", "fit"]
    assert sorted(command_names) == [name for name in embedfit.__all__ if name.islower() and name != "tune_process"]


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if command.setting_names is None])
def test_function_and_command_have_the_same_options(cli, name):
    help_text = read_help(cli, name)
    flags = set(re.findall(r"^  (?:-\w, )?--([\w-]+)", help_text, re.MULTILINE)) - {"help", "json"}
    if name == "mteb":
        flags = flags - {"task"} | {"tasks"}
    positional_names = set(re.findall(r"^  ([A-Z]{2,})(?:\.\.\.)?  ", help_text, re.MULTILINE))
    parameter_names = set(inspect.signature(getattr(embedfit, name)).parameters)
    assert {option.lower().replace("-", "_") for option in flags | positional_names} == parameter_names


@pytest.mark.parametrize("name", COMMANDS)
def test_examples_in_help_parse(cli, monkeypatch, name):
    command = COMMANDS[name]
    examples = re.findall(r"^  embedfit (.*)", read_help(cli, name).partition("Examples:")[2], re.MULTILINE)
    parsed_options = []

    def record_options(**options):
        values = {key: value for key, value in options.items() if key in get_option_fields(command.options_class)}
        parsed_options.append(parse_options(command.options_class, **values))

    record_options.__signature__ = inspect.signature(command.callback)
    monkeypatch.setitem(COMMANDS, name, replace(command, callback=record_options))
    for example in examples:
        assert example.split()[0] == name
        assert cli(*shlex.split(example)) == (0, "", "")
    assert len(parsed_options) == len(command.examples) > 0


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_placeholders_instead_of_python_types(cli, name):
    placeholders = re.findall(r"^  (?:-\w, )?--[\w-]+ (\S+)", read_help(cli, name), re.MULTILINE)
    assert placeholders
    for placeholder in placeholders:
        assert re.fullmatch(r"[A-Z]+|\{[\w,-]+\}", placeholder)


@pytest.mark.parametrize("name", COMMANDS)
def test_option_descriptions_are_sentences(name):
    for field in get_option_fields(COMMANDS[name].options_class).values():
        assert re.fullmatch(r"[A-Z].+\.", get_field_metadata(field).description)


def test_fit_help_lists_main_options_first_and_shows_defaults(cli):
    help_text = read_help(cli, "fit")
    main_section, *other_sections = help_text.partition("\nOptions:")[2].split("\n\n")
    assert help_text.startswith("Usage: embedfit fit DATA --out RUN [OPTIONS]\n")
    assert "--corpus" in main_section
    assert len(other_sections) > 5
    assert max(len(re.findall(r"^  -", section, re.MULTILINE)) for section in [main_section, *other_sections]) <= 12
    assert "The default is 0.7 and 0.5." in " ".join(help_text.split())


@pytest.mark.parametrize(
    ("arguments", "expected_start"),
    [
        (["a \udcff"], "error: query "),
        (["a", "--threshold", "nan"], "error: --threshold "),
        (["a", "--top", "0"], "error: --top "),
    ],
)
def test_invalid_argument_is_reported_by_its_command_line_name(cli, arguments, expected_start):
    status, _, error = cli("search", "missing-index", *arguments)
    assert status == 2
    assert error.startswith(expected_start)


def test_unknown_command_gets_a_suggestion(cli):
    status, _, error = cli("serch")
    assert status == 2
    assert "'search'" in error
