"""The long runs that write files: they read a source in flat memory, in one process or several."""
