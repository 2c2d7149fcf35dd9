"""Templates: names with # for each number, and without the base model's prefix."""

import re


def template(name: str, prefix: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name.removeprefix(f"{prefix}."))


def numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdigit()]
