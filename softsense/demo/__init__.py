"""A simulated distillation column, to try softsense on without a plant."""
