"""Stage 4, fault detection: the `Detector` protocol and its implementations."""
