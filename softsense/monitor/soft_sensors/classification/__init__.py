"""Soft sensors for class targets, such as good, OK or bad: a discriminant that each lab result updates."""
