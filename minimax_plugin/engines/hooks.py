"""The error with which the plugin stops a start."""

from .core.patching import PluginError

__all__ = ["PluginError"]
