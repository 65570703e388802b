"""The scheduler decides what runs in each step and where its KV lives. It holds no tensor."""
