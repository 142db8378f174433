"""Parses tables as lab results."""
