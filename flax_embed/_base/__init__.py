"""What every layer stands on: errors, files, storage, hardware and sharding."""
