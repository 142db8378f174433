"""Where a table begins, and what each column is for."""
