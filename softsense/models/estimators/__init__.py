"""The methods as scikit-learn estimators. Import them from `softsense.models`."""
