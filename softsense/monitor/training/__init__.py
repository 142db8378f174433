"""Prepare the training data, and fit each stage of the monitor on it."""
