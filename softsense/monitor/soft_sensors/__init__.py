"""Stage 6: predicts lab results, as numbers (`regression`) or classes (`classification`)."""
