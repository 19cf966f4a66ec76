import pickle
from dataclasses import MISSING
from pathlib import Path

import msgspec
import numpy as np
import pytest

import embedfit
from embedfit import InputError, ResourceError
from embedfit.config import options
from embedfit.config.arguments import EncoderArguments, EvaluationArguments
from embedfit.config.parsing import (
    bind_options,
    get_explicit_options,
    get_option_fields,
    parse_options,
    parse_seconds,
    strip_annotations,
    translate_flags,
)

OPTIONS_CLASSES = [value for name, value in vars(options).items() if name.endswith("Options")]


def parse_with_required_options(options_class, **values):
    required = {name: "path" for name, field in get_option_fields(options_class).items() if field.default is MISSING}
    return parse_options(options_class, **required | values)


@pytest.mark.parametrize("options_class", OPTIONS_CLASSES)
def test_every_typed_option_rejects_invalid_values_and_accepts_its_default(options_class):
    for name, field in get_option_fields(options_class).items():
        is_data = "Any" in str(strip_annotations(field.type))
        for value in ["a \udcff"] if is_data else ["a \udcff", object(), float("nan"), float("inf"), [float("nan")]]:
            with pytest.raises(InputError) as error:
                parse_with_required_options(options_class, **{name: value})
            assert error.value.options == (name,)
        if field.default not in (MISSING, None):
            parsed = parse_with_required_options(options_class, **{name: field.default})
            assert get_explicit_options(parsed)[name] == field.default


@pytest.mark.parametrize("invalid", [{"vectors": "float16"}, {"task": "routing"}, {"add": "no"}, {"model": ["a", "b"]}])
def test_index_validates_options_before_writing(tmp_path, invalid):
    with pytest.raises(InputError) as error:
        embedfit.index({"a": "text"}, tmp_path / "index", **invalid)
    assert error.value.options == tuple(invalid)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["max_requests", "max_megabytes"])
def test_server_limits_must_be_positive(name):
    with pytest.raises(InputError) as error:
        parse_options(options.ServeOptions, "model", **{name: 0})
    assert error.value.options == (name,)


def test_numpy_numbers_and_paths_are_accepted():
    parsed = parse_options(options.SearchOptions, Path("index"), top=np.int64(3), threshold=np.float32(0.5))
    assert (parsed.index, parsed.top, parsed.threshold) == (Path("index"), 3, 0.5)
    assert parse_options(options.FitOptions, "data", "run", model=[Path("a"), "b"]).model == [Path("a"), "b"]


def test_required_option_cannot_be_none():
    with pytest.raises(InputError) as error:
        embedfit.index("documents", None)
    assert error.value.options == ("out",)


def test_explicit_default_survives_group_extraction_and_is_not_serialized():
    parsed = parse_options(options.CompareOptions, "old", "new", gain="linear", seed=None)
    for source in (parsed, pickle.loads(pickle.dumps(parsed))):
        assert get_explicit_options(EvaluationArguments.from_object(source)) == {"gain": "linear"}
    encoder_arguments = EncoderArguments.from_object(parse_options(options.EncoderOptions, plain_usage=False))
    assert get_explicit_options(encoder_arguments) == {"plain_usage": False}
    assert msgspec.json.encode(encoder_arguments) == msgspec.json.encode(EncoderArguments())


@pytest.mark.parametrize("duration", ["1,200s", "1h1,000s", "9" * 400 + "s", "nan", "infs"], ids=lambda text: text[:9])
def test_parse_seconds_rejects_ambiguous_and_infinite_durations(duration):
    with pytest.raises(InputError) as error, translate_flags(options.FitOptions):
        parse_seconds(duration)
    assert error.value.options == ("time",)


def test_parse_seconds_accepts_decimal_comma():
    assert parse_seconds("1,5h") == parse_seconds("1.5h") == 5400


def translate_message(message, options_class=options.FitOptions, argument_values=()):
    with pytest.raises(ResourceError) as error, translate_flags(options_class, argument_values):
        raise ResourceError(message)
    assert error.value.get_command_message() == message
    return error.value


@pytest.mark.parametrize(
    ("message", "expected_message", "expected_options"),
    [
        ("Lower --batch-size or --lr, or --lr.", "Lower `batch_size` or `lr`, or `lr`.", ("batch_size", "lr")),
        ("Pass --epochs 0.5, or --lr 1e-4.", "Pass `epochs=0.5`, or `lr=1e-4`.", ("epochs", "lr")),
        ("Pass --carve sorted-hash.", "Pass `carve='sorted-hash'`.", ("carve",)),
        ("(--device cpu)", "(`device='cpu'`)", ("device",)),
        ("Use --long chunks or mean.", "Use `long='chunks'` or mean.", ("long",)),
        ("--trial and --no-role-prompts", "`trial=True` and `role_prompts=False`", ("trial", "role_prompts")),
        ("The model's --test isn't set.", "The model's `test` isn't set.", ("test",)),
        ("--seed cannot be '--lr 3'.", "`seed` cannot be '--lr 3'.", ("seed",)),
        ("Pass --columns query=A,text=B+C.", "Pass `columns='query=A,text=B+C'`.", ("columns",)),
        ("Pass --labels 'it'\"'\"'s --lr=1'", 'Pass `labels="it\'s --lr=1"`', ("labels",)),
        ("Run embedfit audit a.csv, or pass --trial.", "Run embedfit audit a.csv, or pass `trial=True`.", ("trial",)),
        ("Run embedfit audit a.csv\nor set --seed", "Run embedfit audit a.csv\nor set `seed`", ("seed",)),
        ("embedfit needs --corpus.", "embedfit needs `corpus`.", ("corpus",)),
    ],
)
def test_flags_become_keyword_arguments(message, expected_message, expected_options):
    error = translate_message(message)
    assert (str(error), error.options) == (expected_message, expected_options)


@pytest.mark.parametrize(
    "message",
    [
        "Row 3 has the query 'what does --seed 3 do?' twice.",
        'Row 3 has the query "what\'s --seed for?" twice.',
        "Cannot read models--out--seed/--test, --out.csv, --seed_3 or --model/a.",
        "Run: embedfit index 'my docs, 2.csv' --model run.1 --out INDEX --deterministic",
        "Run `other-tool --seed 1`.",
        "--fuse and --no-seed are not options of fit.",
    ],
)
def test_quoted_text_paths_command_lines_and_unknown_flags_stay_verbatim(message):
    error = translate_message(message)
    assert (str(error), error.options) == (message, ())


def test_flag_with_a_different_keyword_name_is_translated():
    error = translate_message("Pass --task or --data.", options.MtebOptions)
    assert (str(error), error.options) == ("Pass `tasks` or `data`.", ("tasks", "data"))


@pytest.mark.parametrize("path_type", [str, Path])
def test_unquoted_argument_value_stays_verbatim(path_type):
    with pytest.raises(InputError) as error:
        embedfit.evaluate("data.csv", recipe=path_type("old --seed 3 recipe"))
    assert str(error.value).startswith("No recipe old --seed 3 recipe exists. Pass `recipe` ")
    assert error.value.options == ("recipe",)


def test_outermost_function_determines_the_translation():
    @bind_options(options.EncoderOptions)
    def load_encoder(_) -> None:
        raise InputError("Pass --device cpu, or --rerun, or --long mean.")

    @bind_options(options.VerifyOptions)
    def verify(_) -> None:
        load_encoder()

    with pytest.raises(InputError) as error:
        verify("run")
    for instance in (error.value, pickle.loads(pickle.dumps(error.value))):
        assert str(instance) == "Pass `device='cpu'`, or `rerun=True`, or --long mean."
        assert instance.get_command_message() == "Pass --device cpu, or --rerun, or --long mean."
        assert instance.options == ("device", "rerun")
