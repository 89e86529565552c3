"""What commands do with `barca.store` besides recording: sinks, uploads, backups and the size limit."""
