"""Sources and outputs: one module or package for each external system."""
