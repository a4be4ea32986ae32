"""VectorEnv, which needs only Gymnasium."""
