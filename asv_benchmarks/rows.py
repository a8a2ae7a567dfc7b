"""Track nq's median seconds per call for every table row of `nq bench`."""

import nq
from nq.bench import cpu

CASES = {
    f"{table}: {row}": case
    for table, (_, cases) in cpu.build_tables(list(nq.formats.values())).items()
    for row, case in cases.items()
}


def track_seconds(row):
    return CASES[row]().seconds["nq"]


track_seconds.params = list(CASES)
track_seconds.param_names = ["row"]
track_seconds.unit = "seconds"
track_seconds.timeout = 300
