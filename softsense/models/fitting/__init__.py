"""Fitting and cross-validation of latent-variable models on plain arrays, without scikit-learn."""
