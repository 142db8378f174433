"""The routes of the JSON API, which docs/api.md specifies."""
