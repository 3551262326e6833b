"""Automatic mixed precision for JAX."""

from .transforms.plan import Decision, Plan
from .transforms.regions import full_precision
from .transforms.stats import collect_operator_stats
from .transforms.wrapper import autocast

__all__ = ["Decision", "Plan", "autocast", "collect_operator_stats", "full_precision"]
