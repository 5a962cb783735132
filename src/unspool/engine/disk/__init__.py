"""The prefix cache on disk. It is imported only for `load(cache_dir=)`."""
