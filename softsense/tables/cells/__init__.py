"""Parses cells as numbers, digital states and quality codes."""
