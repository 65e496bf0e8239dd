"""The table of rules. An Op that is not in it is refused."""

from collections.abc import Callable
from typing import Any

from pytensor.graph.op import Op

from pymc_pg.graph.numeric import is_named_dims_op

# rule(tape, node, *inputs) returns the node's output, or a list of them. It is called only when some input
# is not constant, and it raises NoRuleError for inputs that it does not cover.
Rule = Callable[..., Any]

_RULES: dict[str, Rule] = {}


def register_rule(*op_names: str) -> Callable[[Rule], Rule]:
    """Register a rule by class name, because classes move and vanish between PyTensor's versions."""

    def add_rule(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_names, function))
        return function

    return add_rule


def find_rule(op: Op) -> Rule | None:
    """The rule for exactly this class: a subclass, or a user's Op of the same name, may compute anything."""
    kind = type(op)
    is_library_op = kind.__module__.startswith(("pytensor.", "pymc.")) and not is_named_dims_op(op)
    return _RULES.get(kind.__name__) if is_library_op else None
