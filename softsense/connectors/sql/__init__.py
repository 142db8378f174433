"""SQL source, for any database with an SQLAlchemy dialect. Names are quoted or bound, never interpolated."""
