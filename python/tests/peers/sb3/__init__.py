"""pytdict.sb3, which needs only Stable-Baselines3."""
