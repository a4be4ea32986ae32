"""Every use of tensordict's private names, which any of its minor releases may change."""
