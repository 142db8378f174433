"""The daemon's HTTP server: the operator page, the JSON API, the health check and metrics."""
