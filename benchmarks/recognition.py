"""Fault classification on Tennessee Eastman: trained on the dNN runs, tested on the faulty rows of dNN_te.

python benchmarks/recognition.py [DATA_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from softsense.monitor.fault_classification.fit import FaultPeriod, fit_fault_library
from softsense.monitor.fault_classification.library import FaultClassifier
from softsense.monitor.grid import Grid
from softsense.records import Rows
from softsense.utils.durations import MINUTE

PERIOD, ONSET_ROW, TEST_ROW_COUNT = 3 * MINUTE, 160, 960
FAULTS = [f"{number:02d}" for number in range(1, 22)]
DETECTABLE_FAULTS = [fault for fault in FAULTS if fault not in ("03", "09", "15")]


def main(data_directory: Path) -> None:
    def read_run(name: str) -> Rows:
        values = pd.read_csv(data_directory / f"tep/{name}.csv.gz").to_numpy()
        return Rows(np.arange(len(values)) * PERIOD, values)

    grid = Grid(PERIOD, 0, list(pd.read_csv(data_directory / "tep/d00.csv.gz", nrows=0)))
    normal_runs = [read_run("d00"), read_run("d00_te")]
    periods = {fault: FaultPeriod(fault, read_run(f"d{fault}")) for fault in FAULTS}
    test_runs = {fault: read_run(f"d{fault}_te") for fault in FAULTS}

    def classify_faults(known_faults: list[str], test_faults: list[str], stride: int) -> pd.DataFrame:
        """Train on `known_faults`, and classify every `stride`-th faulty row of `test_faults`."""
        library = fit_fault_library(normal_runs, [periods[fault] for fault in known_faults], grid)
        row_indices = range(ONSET_ROW, TEST_ROW_COUNT, stride)
        return pd.DataFrame(
            [
                (fault, match.label, match.is_stable)
                for fault in test_faults
                for match in FaultClassifier(library).classify_rows(test_runs[fault], row_indices)
            ],
            columns=["fault", "label", "is_stable"],
        )

    all_known = classify_faults(FAULTS, FAULTS, 1)
    one_unknown = pd.concat(
        classify_faults([other for other in FAULTS if other != fault], [fault], 10)
        for fault in DETECTABLE_FAULTS
    )
    three_known = pd.concat(
        classify_faults(known_faults, [fault for fault in DETECTABLE_FAULTS if fault not in known_faults], 20)
        for known_faults in (DETECTABLE_FAULTS[start::6] for start in range(6))
    )
    is_error, is_detectable = all_known.label != all_known.fault, all_known.fault.isin(DETECTABLE_FAULTS)
    is_stable = is_detectable & all_known.is_stable
    masks = {
        "Rows not given the right label, all 21 faults": is_error,
        "The same, without faults 3, 9 and 15, which are barely detectable": is_error[is_detectable],
        "The same, once the label is stable": is_error[is_stable],
        "Stable rows given another fault's label": (is_error & all_known.label.notna())[is_stable],
        'Stable rows of a new fault called "unlike any known", with 20 known': (
            one_unknown.label[one_unknown.is_stable].isna()
        ),
        "The same, with 3 known": three_known.label[three_known.is_stable].isna(),
    }
    print("| Figure | % of rows |\n|---|---|")
    for description, mask in masks.items():
        print(f"| {description} | {100 * mask.mean():.1f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared" / "data"))
