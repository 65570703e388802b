"""Workers on a Ray cluster. Ray places them and notices lost nodes; no step passes through it."""
