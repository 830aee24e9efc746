"""Reachable sets against a disturbance."""
