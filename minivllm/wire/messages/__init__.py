"""Every message, filed by its subject.

Per-token data travels in one message per step. A request has a sequence for each of its choices;
steps, outputs and deltas name sequences.

Tap recordings hold these messages, so a new field needs a default: see `tap/recording.py`.
"""

from minivllm.wire.messages.adapters import *  # noqa: F403
from minivllm.wire.messages.base import *  # noqa: F403
from minivllm.wire.messages.control import *  # noqa: F403
from minivllm.wire.messages.epochs import *  # noqa: F403
from minivllm.wire.messages.images import *  # noqa: F403
from minivllm.wire.messages.manifest import *  # noqa: F403
from minivllm.wire.messages.markup import *  # noqa: F403
from minivllm.wire.messages.parts import *  # noqa: F403
from minivllm.wire.messages.pooling import *  # noqa: F403
from minivllm.wire.messages.ring import *  # noqa: F403
from minivllm.wire.messages.steps import *  # noqa: F403
from minivllm.wire.messages.workers import *  # noqa: F403
