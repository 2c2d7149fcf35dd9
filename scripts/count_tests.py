"""Sums up a GoogleTest JSON report in one line."""

import collections
import json
import sys
from pathlib import Path


def main() -> None:
    counts: collections.Counter[str] = collections.Counter()
    for suite in json.loads(Path(sys.argv[1]).read_text())["testsuites"]:
        for test in suite["testsuite"]:
            if test.get("failures"):
                counts["failed"] += 1
            else:
                counts["passed" if test["result"] == "COMPLETED" else "skipped"] += 1
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))


if __name__ == "__main__":
    main()
