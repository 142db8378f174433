"""The deterministic monitoring engine and its training. It uses no clock, threads, sockets or config."""
