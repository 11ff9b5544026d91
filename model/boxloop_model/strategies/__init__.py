"""Query strategies, which rank the unlabeled images. `interface.py` defines what a strategy implements.

The server and `boxloop status` create a strategy to validate its name. Strategy modules therefore import torch and
SciPy only inside the methods that use them.
"""

import inspect
import pkgutil
from importlib.metadata import entry_points

from boxloop_model.errors import BoxloopError
from boxloop_model.strategies.interface import Strategy, StrategySettings

ENTRY_POINT_GROUP = "boxloop.strategies"
DEFAULT_STRATEGY = "default"
BUILT_IN_STRATEGIES = {
    DEFAULT_STRATEGY: "hybrid:CostAwareStrategy",
    "blend": "hybrid:HybridStrategy",
    "thrifty": "hybrid:GainPerActionStrategy",
    "cald": "cald:Cald",
    "confidence": "confidence:HighConfidence",
    "uncertainty": "uncertainty:Uncertainty",
    "schedule": "schedule:ConfidenceSchedule",
    "entropy": "entropy:Entropy",
    "ls+c": "stability:Stability",
    "lt/c": "tightness:Tightness",
    "image-coverage": "image_coverage:ImageCoverage",
    "object-coverage": "object_coverage:ObjectCoverage",
    "random": "random:Random",
}
"""The import path of each built-in strategy, relative to this package."""


def create_strategy(name: str, settings: StrategySettings | None = None) -> Strategy:
    """Return the strategy `name`: a built-in name, an installed package's entry point, or `module:Class`."""
    import_path = _find_import_path(name)
    try:
        strategy_class = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise BoxloopError(f"The strategy {name} cannot be loaded ({error}). Install its package.") from error
    is_strategy = inspect.isclass(strategy_class) and issubclass(strategy_class, Strategy)
    if not is_strategy or inspect.isabstract(strategy_class):
        raise BoxloopError(f"{import_path} is not a strategy. Derive it from Strategy and define all abstract methods.")
    return strategy_class(settings)


def _find_import_path(name: str) -> str:
    if name.lower() in BUILT_IN_STRATEGIES:
        return f"{__name__}.{BUILT_IN_STRATEGIES[name.lower()]}"
    plugins = {entry_point.name: entry_point.value for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    import_path = plugins.get(name, name)
    if ":" not in import_path:
        available_names = ", ".join([*BUILT_IN_STRATEGIES, *plugins])
        raise BoxloopError(f"There is no strategy {name!r}. Use one of {available_names}, or your own as module:Class.")
    return import_path
