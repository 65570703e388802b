"""Every message, filed by the process that first receives it.

Per-token data travels in one message per step. A request has a job for each of its choices; steps,
outputs and deltas name jobs.

Tap recordings hold these messages, so a new field needs a default: see `tap/recording.py`.
"""

from minivllm.wire.messages.parts import *  # noqa: F403
from minivllm.wire.messages.ring import *  # noqa: F403
from minivllm.wire.messages.workers import *  # noqa: F403
