"""What release b1529d8 did, recorded from its own build. No expectation here may change."""

import sys
from pathlib import Path

from programs import BIN, ROOT, run, sharing_server
from surface import surface

HERE = Path(__file__).parent


def test_the_cpp_program_gets_the_same_parts_bytes_and_handles():
    with sharing_server() as (_, socket):
        assert run(BIN / "quantd_released_program", socket) == (HERE / "program.txt").read_text()


def test_the_python_program_runs(server):
    path = {"PYTHONPATH": str(ROOT / "client/python")}
    assert run(sys.executable, HERE / "program.py", server.address, env=path) == "ok\n"


def test_every_metric_flag_chart_value_and_field_is_still_there():
    assert set((HERE / "surface.txt").read_text().splitlines()) - surface(ROOT) == set()
