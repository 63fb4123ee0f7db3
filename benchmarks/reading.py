"""CPU time and peak memory of reading tables of 2 million points.

Run `python benchmarks/reading.py [SOURCE_DIRECTORY ...]`. Each directory is another checkout to compare with.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

VIEW_COUNT, POINT_COUNT, REPEAT_COUNT = 100_000, 20, 2

# Each read has its own process, so that the peak resident memory belongs to it.
MEASURE_SCRIPT = """
import re, sys, time
import bayesview as bv

def get_memory(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

initial_memory, start = get_memory("VmRSS"), time.process_time()
views = bv.read_views(sys.argv[1])
print(time.process_time() - start, get_memory("VmHWM") - initial_memory, views.coords.sum())
"""


def write_tables(directory: Path) -> list[Path]:
    """Write the same random views to `directory` as a long and as a wide table."""
    coords = np.random.default_rng(0).uniform(1, 900, (VIEW_COUNT, POINT_COUNT, 2)).round(3)
    keys = pd.DataFrame(
        {"object": [f"animal{view // 100}" for view in range(VIEW_COUNT)], "view": range(VIEW_COUNT)}
    )
    points = [f"p{index}" for index in range(POINT_COUNT)]
    long_table = keys.loc[keys.index.repeat(POINT_COUNT)].assign(
        point=points * VIEW_COUNT, x=coords[..., 0].ravel(), y=coords[..., 1].ravel()
    )
    columns = [f"{point}_{axis}" for point in points for axis in "xy"]
    wide_table = keys.join(pd.DataFrame(coords.reshape(VIEW_COUNT, -1), columns=columns))
    long_table.to_csv(directory / "long.csv", index=False)
    wide_table.to_csv(directory / "wide.csv", index=False)
    return [directory / "long.csv", directory / "wide.csv"]


def measure_read(path: Path, source_directory: Path) -> list[float]:
    """Return the CPU seconds, the added peak MiB and a checksum of one read of `path`."""
    environment = os.environ | {"PYTHONPATH": str(source_directory.resolve())}
    output = subprocess.check_output(
        [sys.executable, "-c", MEASURE_SCRIPT, path], cwd=path.parent, env=environment
    )
    return list(map(float, output.split()))


def main() -> None:
    """Print the best of `REPEAT_COUNT` reads of each table by each checkout."""
    source_directories = [Path(__file__).parents[1], *map(Path, sys.argv[1:])]
    with TemporaryDirectory() as directory:
        for path in write_tables(Path(directory)):
            for source_directory in source_directories:
                seconds, memory, checksum = np.min(
                    [measure_read(path, source_directory) for _ in range(REPEAT_COUNT)], 0
                )
                print(
                    f"{path.name}  {source_directory}  {seconds:.2f} s  {memory:.0f} MiB  sum {checksum:.3f}"
                )


if __name__ == "__main__":
    main()
