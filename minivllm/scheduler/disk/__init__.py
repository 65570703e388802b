"""The prefix cache on disk, as the scheduler sees it: which blocks to move, and when."""
