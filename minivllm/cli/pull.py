"""`minivllm pull`: download a model, so that it later starts with no network."""

import os
from typing import Any

from minivllm.settings import EngineSettings, configure_process
from minivllm.utils.terminal import print_note, size_text


def run(options: dict[str, Any]) -> int:
    settings = configure_process(EngineSettings, options)
    from minivllm.loader.budget import local_budget  # these import torch, which is slow
    from minivllm.loader.prepare import prepare

    budget = local_budget(settings)
    manifest = prepare(1, settings.model, settings.revision, settings.state_dir, budget=budget)
    size = sum(map(os.path.getsize, manifest.weight_files))
    print_note(f"{manifest.name} is on disk ({size_text(size)}), and can start with no network")
    return 0
