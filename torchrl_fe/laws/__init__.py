"""Feedback laws as plain data. Policies, the low-latency path and every export act from these."""
