"""Automatic mixed precision for JAX."""

from . import testing
from .compiler import compiler_options
from .devices import Device, op_support, register_device
from .optim import (
    LarsState,
    LossScaleState,
    MasterWeightsState,
    cast_params,
    lars_momentum,
    loss_scale_state,
    scale_loss,
    with_loss_scale,
    with_master_weights,
)
from .transforms.accuracy import AccuracyReport, compare_accuracy
from .transforms.microbatches import accumulate_gradients, split_feed
from .transforms.numerics import NumericsReport, check_numerics
from .transforms.pipeline import Pipeline
from .transforms.plan import Decision, Plan
from .transforms.regions import full_precision
from .transforms.schedules import Schedule, pipeline_schedule
from .transforms.stats import collect_operator_stats
from .transforms.wrapper import autocast, cpu_fallback

__all__ = [
    "AccuracyReport",
    "Decision",
    "Device",
    "LarsState",
    "LossScaleState",
    "MasterWeightsState",
    "NumericsReport",
    "Pipeline",
    "Plan",
    "Schedule",
    "accumulate_gradients",
    "autocast",
    "cast_params",
    "check_numerics",
    "collect_operator_stats",
    "compare_accuracy",
    "compiler_options",
    "cpu_fallback",
    "full_precision",
    "lars_momentum",
    "loss_scale_state",
    "op_support",
    "pipeline_schedule",
    "register_device",
    "scale_loss",
    "split_feed",
    "testing",
    "with_loss_scale",
    "with_master_weights",
]
