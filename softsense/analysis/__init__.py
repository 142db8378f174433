"""Pure functions of a model and its results, shared by the CLI, the web API and the reports."""
