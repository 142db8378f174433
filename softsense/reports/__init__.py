"""Self-contained HTML reports, which open without a network and can be sent by email."""
