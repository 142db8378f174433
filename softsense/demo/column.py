"""Simulate a fictitious deisobutaniser under simple control, with realistic lags and dead times."""

import numpy as np
import pandas as pd

from softsense.utils.arrays import Floats

TARGET = "Butane in top"  # mol %
TAGS = {  # description and unit
    "FI-101": ("Feed", "t/h"),
    "TI-102": ("Feed temperature", "°C"),
    "TI-103": ("Tray 5", "°C"),
    "TI-104": ("Tray 20", "°C"),
    "TI-105": ("Tray 35", "°C"),
    "TI-106": ("Bottoms temperature", "°C"),
    "PI-107": ("Top pressure", "bar"),
    "PDI-108": ("Pressure drop", "mbar"),
    "FI-109": ("Reflux", "t/h"),
    "TI-110": ("Reflux temperature", "°C"),
    "FI-111": ("Distillate", "t/h"),
    "FI-112": ("Bottoms", "t/h"),
    "FI-113": ("Steam", "t/h"),
    "PI-114": ("Steam chest", "bar"),
    "TI-115": ("Cooling water in", "°C"),
    "TI-116": ("Cooling water out", "°C"),
    "LI-117": ("Reflux drum", "%"),
}


def simulate_column(row_count: int, upset_rows: slice, seed: int = 7) -> tuple[pd.DataFrame, Floats]:
    """Return one row of readings per minute, and the true TARGET.

    During `upset_rows` the condenser lacks cooling water.
    """
    rng, minute = np.random.default_rng(seed), np.arange(row_count)

    def apply_lag(signal: Floats, time_constant: float, dead_time: int = 0) -> Floats:
        """Apply a first-order lag plus dead time, both in minutes."""
        delayed = np.r_[np.full(dead_time, signal[0]), signal[: row_count - dead_time]]
        return pd.Series(delayed).ewm(alpha=1 - np.exp(-1 / time_constant), adjust=False).mean().to_numpy()

    def draw_disturbance(time_constant: float) -> Floats:
        """Return low-pass filtered Gaussian noise of about unit variance."""
        return np.asarray(
            apply_lag(apply_lag(np.r_[0, rng.normal(size=row_count - 1)], time_constant), 8)
            * np.sqrt(2 * time_constant)
        )

    feed, heavies, feed_heat = draw_disturbance(120), draw_disturbance(200), draw_disturbance(90)
    reflux, steam = (
        apply_lag(feed, 10) + 0.7 * draw_disturbance(60),
        apply_lag(feed, 6) + 0.5 * draw_disturbance(45),
    )
    water = np.sin(2 * np.pi * minute / 1440) + 0.3 * draw_disturbance(150)
    fouling = minute / 20_000  # of the reboiler
    cooling_loss = np.zeros(row_count)
    cooling_loss[upset_rows] = 1
    cooling_loss = apply_lag(cooling_loss, 10)

    pressure = apply_lag(0.6 * water + 0.4 * steam, 12) + 4 * cooling_loss
    vapour = apply_lag(steam, 4) + 0.2 * feed_heat
    # The height of the butane concentration front in the column.
    front = 0.7 * heavies + 0.9 * vapour - 0.8 * reflux - 0.1 * feed + 2.5 * cooling_loss
    signals = {  # noise-free value, and standard deviation of the measurement noise
        "FI-101": (42 + 1.5 * feed, 0.12),
        "TI-102": (58 + 1.2 * feed_heat + 0.4 * water, 0.1),
        "TI-103": (49.5 + 0.5 * pressure + 0.15 * apply_lag(front, 35, 12), 0.06),
        "TI-104": (55.8 + 0.5 * pressure + 0.7 * apply_lag(front, 20, 5), 0.08),
        "TI-105": (
            61.4 + 0.5 * pressure + 0.6 * apply_lag(front, 14, 3) + 0.1 * apply_lag(heavies, 10),
            0.08,
        ),
        "TI-106": (
            68.2 + 0.55 * pressure + 0.3 * apply_lag(front, 25, 6) + 0.2 * apply_lag(heavies, 30),
            0.07,
        ),
        "PI-107": (6.8 + 0.09 * pressure, 0.008),
        "PDI-108": (310 + 11 * vapour + 3 * apply_lag(reflux, 5), 1.5),
        "FI-109": (118 + 3.5 * reflux, 0.4),
        "TI-110": (38 + 1.4 * apply_lag(water, 8) + 0.3 * vapour + 6 * cooling_loss, 0.12),
        "FI-111": (17.5 + apply_lag(0.6 * feed + 0.5 * (vapour - reflux) - 0.3 * heavies, 15), 0.1),
        "FI-112": (24.5 + apply_lag(0.9 * feed - 0.5 * (vapour - reflux) + 0.3 * heavies, 20), 0.12),
        "FI-113": (19.5 + 0.7 * steam, 0.08),
        "PI-114": (2.4 + 0.08 * apply_lag(steam, 3) + 0.02 * pressure + 0.03 * fouling, 0.012),
        "TI-115": (22 + 1.6 * water, 0.08),
        "TI-116": (31 + 1.6 * apply_lag(water, 3) + 0.35 * vapour + 5 * cooling_loss, 0.1),
        "LI-117": (
            50
            + 2.5 * apply_lag(vapour - reflux, 6)
            - 2.5 * apply_lag(vapour - reflux, 25)
            - 3 * cooling_loss,
            0.25,
        ),
    }
    readings = {
        tag: (value + noise_std * rng.normal(size=row_count)).round(3)
        for tag, (value, noise_std) in signals.items()
    }
    return pd.DataFrame(readings), np.asarray(1.2 * np.exp(0.2 * apply_lag(front, 40, 20)) + 0.05 * fouling)
