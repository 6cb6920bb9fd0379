"""A run as the driver sees it: its jobs, the writer of its folder, and its progress."""
