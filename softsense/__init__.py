"""Soft sensors and multivariate alarms that run beside a plant historian."""

# Lazy, so that `softsense --help` does not wait for numpy.
lazy from softsense.errors import InputError
lazy from softsense.monitor.engine import Monitor
lazy from softsense.monitor.model import Model
lazy from softsense.monitor.persistence import load, save
lazy from softsense.records import Action

__all__ = ["Action", "InputError", "Model", "Monitor", "load", "save"]
