"""Every setting, and where its value comes from."""

from minivllm.settings.keys import *  # noqa: F403
from minivllm.settings.sources import *  # noqa: F403
from minivllm.settings.table import *  # noqa: F403
