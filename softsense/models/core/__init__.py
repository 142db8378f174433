"""Numerical routines on plain arrays. They do not import scikit-learn, so the monitor can use them."""
