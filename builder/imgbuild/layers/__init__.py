"""The layers that imgbuild makes itself. docs/layers.md gives the reasons."""

from imgbuild.layers.bytecode import bytecode_layers, cached_bytecode
from imgbuild.layers.group import group_layers
from imgbuild.layers.tars import normalise_layer
from imgbuild.layers.wheel import splice_wheel, spliced
from imgbuild.pruning import Pruned, prune
from imgbuild.recipe.wheel_plan import LayerPlan, plan_layers

__all__ = [
    "LayerPlan",
    "Pruned",
    "bytecode_layers",
    "cached_bytecode",
    "group_layers",
    "normalise_layer",
    "plan_layers",
    "prune",
    "splice_wheel",
    "spliced",
]
