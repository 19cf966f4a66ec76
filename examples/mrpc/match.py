"""Match the two sides of MRPC's test pairs under a threshold from dev: python match.py FOLDER PRECISION"""

import csv
import sys
from pathlib import Path

import embedfit

folder, wanted = Path(sys.argv[1]), float(sys.argv[2])
with (folder / "test.tsv").open(encoding="utf-8-sig") as file:
    rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
labels = {(row["#1 String"].strip(), row["#2 String"].strip()): row["Quality"] == "1" for row in rows}
left, right = (list(dict.fromkeys(side)) for side in zip(*labels, strict=True))

found = embedfit.match(left, right, pairs=folder / "dev.tsv", target_precision=wanted)
proposed = [(match.left, match.right) for match in found.matches if match.right is not None]
judged = [labels[pair] for pair in proposed if pair in labels]
print(f"Asked for {wanted}; threshold {found.threshold:.4f}; {len(proposed)} matches, {len(judged)} with a label")
print(f"Precision {sum(judged) / len(judged):.3f}, recall {sum(judged) / sum(labels.values()):.3f}")
