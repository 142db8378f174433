"""Logic shared by the sources that support time-range queries: InfluxDB and SQL."""
