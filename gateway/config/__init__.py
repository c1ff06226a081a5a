"""The settings: flags over environment over `.env` over kvgate.yaml."""

from gateway.config.loading import load_env_file, load_settings
from gateway.config.settings import ModelSettings, Settings

__all__ = ["ModelSettings", "Settings", "load_env_file", "load_settings"]
