"""What a log shows: its system, its controller and its faults."""
