"""Stage 5: label an alarm with the known fault that it resembles, or as unlike any."""
