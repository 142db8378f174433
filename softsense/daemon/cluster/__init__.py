"""Scores rows and trains models on an optional Dask cluster."""
