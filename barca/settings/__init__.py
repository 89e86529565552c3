"""Settings from `barca.toml`, environment variables and flags."""
