import csv

import pytest
import tiny

import embedfit
from embedfit import InputError

TEXT_A = tiny.text(9, 1)
TEXT_B = tiny.text(9, 2)


def get_right_ids(result):
    return [match.right_id for match in result.matches]


def test_match_applies_one_to_one_and_threshold(bert):
    left = [TEXT_A + " bala", TEXT_A, ""]
    right = {"b": TEXT_B, "a": TEXT_A}
    result = embedfit.match(left, right, bert)
    assert get_right_ids(result) == ["a", "a", None]
    embeddings = embedfit.Encoder(bert).encode([TEXT_A, TEXT_B])
    assert result.matches[1].score == pytest.approx(1, abs=1e-5)
    assert result.matches[1].margin == pytest.approx(1 - embeddings[0] @ embeddings[1], abs=1e-5)
    assert set(get_right_ids(embedfit.match(left, right, bert, one_to_one=True))) == {"a", "b", None}
    assert get_right_ids(embedfit.match(left, right, bert, threshold=0.9999)) == [None, "a", None]


@pytest.fixture
def match_command(bert, tmp_path):
    (tmp_path / "left.txt").write_text("=1+1\n@SUM(A1);=2\n")
    (tmp_path / "right.csv").write_text("sku,name\n-007,+cmd\n")
    return ["match", tmp_path / "left.txt", tmp_path / "right.csv", "--model", bert]


def test_csv_output_escapes_formulas(cli, match_command, tmp_path):
    assert cli(*match_command, "--out", tmp_path / "out.csv")[0] == 0
    rows = list(csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row[1:4] for row in rows[1:]] == [["'=1+1", "'-007", "'+cmd"], ["'@SUM(A1);=2", "'-007", "'+cmd"]]


def test_output_does_not_overwrite_input(cli, match_command, tmp_path):
    content = (tmp_path / "right.csv").read_bytes()
    status, _, stderr = cli(*match_command, "--out", tmp_path / "right.csv")
    assert status == 2
    assert "input" in stderr
    assert (tmp_path / "right.csv").read_bytes() == content


def test_labeled_pairs_calibrate_threshold(cli, match_command, tmp_path):
    pairs = [{"a": TEXT_A, "b": TEXT_B if number % 2 else TEXT_A, "label": 1 - number % 2} for number in range(40)]
    pairs_path = tiny.write_csv(tmp_path / "pairs.csv", pairs)
    _, stdout, stderr = cli(*match_command, "--pairs", pairs_path, "--columns", "query=a,document=b")
    assert stdout.count("no match") == 2
    assert "Threshold 1.0000" in stderr


@pytest.mark.parametrize(("left_count", "right_count"), [(60, 60), (700, 650)])
def test_one_to_one_uses_every_duplicate_right_item_once(bert, left_count, right_count):
    result = embedfit.match([TEXT_A] * left_count, [TEXT_A] * right_count, bert, one_to_one=True, threshold=0.9)
    right_ids = [right_id for right_id in get_right_ids(result) if right_id is not None]
    assert len(set(right_ids)) == len(right_ids) == right_count


@pytest.mark.parametrize("one_to_one", [False, True])
def test_list_matched_with_itself_has_no_self_matches(bert, tmp_path, one_to_one):
    path = tmp_path / "items.txt"
    path.write_text(f"{TEXT_A}\n{TEXT_A} bala\n{TEXT_B}\n{TEXT_B}\n")
    matches = embedfit.match(path, str(path), bert, one_to_one=one_to_one).matches
    assert [match.right_id for match in matches] == [matches[index].left_id for index in (1, 0, 3, 2)]
    assert all(match.margin > 0 for match in matches)
    path.write_text(TEXT_A)
    with pytest.raises(InputError, match="at least two"):
        embedfit.match(path, path, bert, one_to_one=one_to_one)


def test_explicit_default_target_precision_is_not_ignored(bert):
    with pytest.raises(InputError) as error:
        embedfit.match([TEXT_A], [TEXT_B], bert, target_precision=0.9)
    assert {"target_precision", "pairs"} <= set(error.value.options)
