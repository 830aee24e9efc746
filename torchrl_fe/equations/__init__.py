"""Control problems in continuous time, and their integration."""
