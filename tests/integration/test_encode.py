"""The `encode` command."""

import numpy as np
from numpy.testing import assert_allclose

from embedfit import Encoder


def test_encode_writes_one_row_for_each_line(cli, bert, tmp_path):
    texts = ["bala, bamo", "", "bala, bamo", "bari"]
    (tmp_path / "texts.txt").write_text("\n".join(texts) + "\n")
    status, _, _ = cli("encode", tmp_path / "texts.txt", "--model", bert, "--out", tmp_path / "embeddings.npy")
    assert status == 0
    assert_allclose(np.load(tmp_path / "embeddings.npy"), Encoder(bert).encode(texts), atol=1e-6)
