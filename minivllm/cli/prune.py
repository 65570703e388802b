"""`minivllm prune`: delete what a start can make again."""

import shutil
from typing import Any

from minivllm.errors import MinivllmError
from minivllm.settings import EngineSettings, load_settings
from minivllm.utils import state
from minivllm.utils.terminal import size_text


def run(options: dict[str, Any]) -> int:
    dry_run = options.pop("dry_run")
    state_dir = load_settings(EngineSettings, options).state_dir
    freed = 0
    try:
        with state.claim(state_dir):
            for name, what in state.CACHES.items():
                if (folder := state_dir / name).exists():
                    freed += (size := state.size(folder))
                    print(f"{what}: {size_text(size)}")
                    if not dry_run:
                        shutil.rmtree(folder)
    except BlockingIOError:
        raise MinivllmError(f"a running minivllm uses {state_dir}; stop it first") from None
    except OSError as error:
        raise MinivllmError(f"cannot prune {state_dir}: {error}") from None
    print(f"{'would free' if dry_run else 'freed'} {size_text(freed)}")
    return 0
