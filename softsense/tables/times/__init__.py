"""Finds the time columns of a table, parses them, and converts local times to UTC."""
