# A corpus on disk.
