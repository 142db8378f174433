"""Multivariate statistical process control: eight charts on an adaptive model of normal operation.

A deviation is a tag's standardized residual from its conditional mean, given the other tags of its row.
An innovation is the error of the one-step prediction from earlier rows.
"""
