"""Tries each type's exports, and records in the table that it did, and what failed unforeseen.

Run it after generate.py and a build, so that quantctl has the new table.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
from pathlib import Path

import trials
from generate import TABLE, quiet, write_table


def try_type(quantctl: list[str], model_type: str) -> tuple[str, list[trials.Trial]]:
    quiet()
    try:
        return model_type, list(trials.trials(model_type, quantctl))
    except ValueError:
        return model_type, []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="the address of a running quantd")
    parser.add_argument("types", nargs="*", help="by default all")
    parser.add_argument("--quantctl", default="build/bin/quantctl")
    parser.add_argument("--log", type=Path, default="build/trials.jsonl", help="gets every trial")
    arguments = parser.parse_args()
    table = json.loads(TABLE.read_text())
    work = functools.partial(try_type, [arguments.quantctl, "--server", arguments.server])
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=60) as pool, arguments.log.open("a") as log:
        for model_type, results in pool.imap_unordered(work, arguments.types or table["types"]):
            print(json.dumps([model_type, *map(dataclasses.asdict, results)]), file=log, flush=True)
            trials.record(results, table["types"][model_type])
    write_table(table)


if __name__ == "__main__":
    main()
