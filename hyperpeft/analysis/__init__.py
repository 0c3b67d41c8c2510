"""Routing statistics, attribution maps and their plots. Only the plots need matplotlib."""

from .attribution import daam
from .inspection import NotApplicableError
from .plots import plot_daam, plot_entropy, plot_patch_grid, plot_routing, plot_usage
from .report import save_figures
from .routing import hyperedge_usage, patch_routing, record_routing, routing_entropy

__all__ = [
    "NotApplicableError",
    "daam",
    "hyperedge_usage",
    "patch_routing",
    "plot_daam",
    "plot_entropy",
    "plot_patch_grid",
    "plot_routing",
    "plot_usage",
    "record_routing",
    "routing_entropy",
    "save_figures",
]
