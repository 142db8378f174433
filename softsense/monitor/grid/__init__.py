"""Stage 1: resample irregular readings onto a regular time grid by a zero-order hold."""

from softsense.monitor.grid.definition import MIN_HOLD_STEPS, UNKNOWN_LEVEL_CODE, Grid
from softsense.monitor.grid.fit import fit_grid

__all__ = ["MIN_HOLD_STEPS", "UNKNOWN_LEVEL_CODE", "Grid", "fit_grid"]
