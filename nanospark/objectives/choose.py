"""The one place that picks an objective. Chat and denoising are imported only if they are chosen."""

from config import Config
from nanospark.objectives.causal import Objective
from nanospark.token_files.data_folder import holds_conversations


def objective_named(name: str, is_chat: bool = False) -> Objective:
    if name != "causal":
        from nanospark.objectives.denoise.objectives import Denoiser

        return Denoiser()
    if is_chat:
        from nanospark.objectives.chat import ChatObjective

        return ChatObjective()
    return Objective()


def objective_for(cfg: Config) -> Objective:
    """A run is a chat run if any of its data folders holds conversations."""
    return objective_named(cfg.objective, holds_conversations(cfg.data_dirs))
