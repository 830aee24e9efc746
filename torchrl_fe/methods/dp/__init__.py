"""Dynamic programming for systems that move in steps."""
