from generated.threads import threaded  # noqa: F401
