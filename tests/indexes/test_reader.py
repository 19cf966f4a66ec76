import pytest

import embedfit
from embedfit import CorruptFileError

CORRUPTIONS = {
    "zeroed end": lambda content: content[:-8] + bytes(8),
    "overwritten end": lambda content: content[:-4] + b"\xff" * 4,
    "truncated": lambda content: content[:-9],
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("array_name", ["vectors", "bounds", "spans", "ids", "texts", "texts-bounds"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_array_is_detected_and_suggested_command_repairs_it(cli, bert, tmp_path, array_name, corruption):
    directory = tmp_path / "index"
    documents_path = tmp_path / "docs.txt"
    documents_path.write_text("bala bamo\nbari basu\n")
    embedfit.index(documents_path, directory, bert)
    expected_hits = embedfit.search(directory, "bala")
    array_path = directory / "data-1" / f"{array_name}.npy"
    array_path.write_bytes(CORRUPTIONS[corruption](array_path.read_bytes()))
    with pytest.raises(CorruptFileError):
        embedfit.Index(directory)
    status, stdout, stderr = cli("search", directory, "bala")
    assert (status, stdout) == (2, "")
    suggested_command = stderr.split("with: embedfit ")[1].replace("DOCS", str(documents_path))
    assert cli(*suggested_command.split())[0] == 0
    assert embedfit.search(directory, "bala") == expected_hits
