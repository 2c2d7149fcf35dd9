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


def try_type(quantctl: list[str], schemes: dict[str, int], model_type: str) -> list[trials.Trial]:
    quiet()
    return list(trials.trials(model_type, quantctl, schemes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="the address of a running quantd")
    parser.add_argument("types", nargs="*", help="by default all")
    parser.add_argument("--quantctl", default="build/bin/quantctl")
    parser.add_argument("--log", type=Path, default="build/trials.jsonl", help="gets every trial")
    about = "only those schemes, for types that have been through the others"
    parser.add_argument("--microscaled", action="store_true", help=about)
    arguments = parser.parse_args()
    table = json.loads(TABLE.read_text())
    tried = []
    schemes = trials.MICROSCALED if arguments.microscaled else trials.SCHEMES
    quantctl = [arguments.quantctl, "--server", arguments.server]
    work = functools.partial(try_type, quantctl, schemes)
    with (
        multiprocessing.get_context("spawn").Pool(maxtasksperchild=60) as pool,
        arguments.log.open("a") as log,
    ):
        pending = {
            name: pool.apply_async(work, [name]) for name in arguments.types or table["types"]
        }
        for model_type, job in pending.items():
            try:
                results = job.get(timeout=120)
            except Exception as error:
                # A loader that crashes its process never answers.
                print(f"{model_type} is not tried: {error!r:.150}", flush=True)
                results = []
            print(json.dumps([model_type, *map(dataclasses.asdict, results)]), file=log, flush=True)
            if results or not arguments.microscaled:
                trials.record(results, table["types"][model_type])
                tried += [results] * ("tried" in table["types"][model_type])
    write_table(table)
    print(trials.summary(tried))


if __name__ == "__main__":
    main()
