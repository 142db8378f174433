"""Soft sensors for numeric targets: an ensemble, or a static equation, that each lab result updates."""
