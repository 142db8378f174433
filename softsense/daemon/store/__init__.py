"""The daemon's SQLite database: rows, lab results, events, alarms, models, snapshots and offsets."""
