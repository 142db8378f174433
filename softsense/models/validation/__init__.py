"""Evaluation of models on held-out data: cross-validation, permutation tests, jackknife and comparison."""
