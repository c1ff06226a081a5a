"""kvgate's settings. Flags override variables, which override `.env`, which overrides the file."""

from gateway.config.environment import load_env_file
from gateway.config.loading import load_settings
from gateway.config.model_settings import ModelSettings
from gateway.config.settings import Settings

__all__ = ["ModelSettings", "Settings", "load_env_file", "load_settings"]
