"""Reads historian exports and lab files, follows growing files, and writes results and events."""

from softsense.connectors.files.inputs import PlantHistory, read_history_files
from softsense.connectors.files.writing import write_events, write_results
from softsense.records import ReadOptions

__all__ = ["PlantHistory", "ReadOptions", "read_history_files", "write_events", "write_results"]
