"""InfluxDB source and output, on the /query and /write endpoints that versions 1, 2 and 3 share."""
