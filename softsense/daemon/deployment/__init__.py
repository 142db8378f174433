"""Retrains a model, evaluates it in shadow, and promotes it or rolls it back."""
