"""General helpers, which know nothing of plants."""
