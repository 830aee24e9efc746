"""What a policy really earns, and how far a log can be trusted."""
