"""Stage 7, alarms: rules that emit condition events, and the ISA-18.2 manager that turns them into events."""
