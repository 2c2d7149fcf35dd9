"""Sums up JUnit reports in one line."""

import collections
import sys
from xml.etree import ElementTree


def main() -> None:
    counts: collections.Counter[str] = collections.Counter()
    for path in sys.argv[1:]:
        for test in ElementTree.parse(path).iter("testcase"):
            notes = {child.tag for child in test}
            if notes & {"failure", "error"}:
                counts["failed"] += 1
            else:
                counts["skipped" if "skipped" in notes else "passed"] += 1
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))


if __name__ == "__main__":
    main()
