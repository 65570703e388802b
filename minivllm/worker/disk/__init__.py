"""The prefix cache on disk, as a worker sees it: a folder with a file for each block."""
