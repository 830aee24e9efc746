"""Gymnasium, Stable-Baselines3 and TorchRL. None of them is needed to import this."""
