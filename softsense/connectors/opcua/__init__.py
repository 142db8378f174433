"""OPC UA: a source with status codes and history, and an output that writes one prediction."""
