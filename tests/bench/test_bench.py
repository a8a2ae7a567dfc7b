"""`nq bench` end to end, on two small tables."""

import json

from tests.support import run_python


def test_bench_prints_tables_and_saves_json(tmp_path):
    path = tmp_path / "results.json"
    arguments = "--formats", "Q4_0", "--tables", "small", "numpy", "--json", path
    assert "nq / NumPy" in run_python("-m", "nq", "bench", *arguments, COLUMNS=120)
    result = json.loads(path.read_text())["small"]["q4_0"]
    assert 0 < result["errors"]["nq"] < 0.02
