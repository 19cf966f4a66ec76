"""Turn ArguAna Counterargs into a pair table: each point, its counter, its debate and its split."""

import argparse
import json
import re
from pathlib import Path


def clean(path: Path) -> str:
    """A text as BEIR has it: without links or line breaks. A point that has no counter gets an empty one."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return re.sub(r"http\S+", "", text).replace("\n", " ").strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the archive's directory 02-extracted-arguments")
    parser.add_argument("out", type=Path, help="the .jsonl file to write")
    arguments = parser.parse_args()
    rows = [
        {
            "query": clean(point),
            "document": clean(point.with_name(point.name.replace("a-point", "b-counter"))),
            "group": "/".join(point.parts[-4:-2]),
            "split": split,
        }
        for split in ("training", "validation")
        for point in sorted((arguments.directory / split).glob("*/*/*/*a-point.txt"))
    ]
    if not rows:
        parser.error(f"{arguments.directory} holds no training/theme/debate/side/*-point.txt")
    arguments.out.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"{arguments.out}: {len(rows):,} points")


if __name__ == "__main__":
    main()
