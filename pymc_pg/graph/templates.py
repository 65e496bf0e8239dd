"""Build a subgraph once and copy it for each use. `make_node` costs ten times as much as copying a node."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.type import TensorType
from pytensor.tensor.type_other import NoneConst, NoneTypeT

from pymc_pg.graph.numeric import perform_node

MAX_STATIC_LENGTH = 4  # a longer axis has no static length in a template, so that other data can share it


@dataclass(frozen=True)
class Template:
    """A subgraph from `inputs` to `outputs`. Its nodes that have only constant inputs are folded into `constants`."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    nodes: Sequence[Apply]
    constants: dict[Variable, Variable]

    @classmethod
    def from_graph(cls, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Self:
        nodes = []
        constants: dict[Variable, Variable] = {}
        for node in toposort(outputs, blockers=inputs):
            sources = [constants.get(source, source) for source in node.inputs]
            is_tensor = all(isinstance(output.type, TensorType) for output in node.outputs)
            if is_tensor and all(isinstance(source, Constant) for source in sources):
                results = perform_node(node, [source.data for source in sources])
                for output, result in zip(node.outputs, results, strict=True):
                    constants[output] = output.type.make_constant(result)
            else:
                nodes.append(node)
        return cls(inputs, outputs, nodes, constants)

    def build_copy(self, inputs: Sequence[Variable]) -> list[Variable]:
        """The outputs of a copy of the subgraph that is applied to `inputs`."""
        copies = self.constants | dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            outputs = [output.type.variable_type(output.type, None) for output in node.outputs]
            Apply(node.op, [copies.get(source, source) for source in node.inputs], outputs)
            copies.update(zip(node.outputs, outputs, strict=True))
        return [copies.get(output, output) for output in self.outputs]


def build_from_template(build: Callable[..., Variable], key: Hashable, inputs: Sequence[Variable]) -> Variable:
    """A graph equal to `build(key, *inputs)`, which must depend only on `key` and on the types of `inputs`."""
    return _get_template(build, key, tuple(map(describe_type, inputs))).build_copy(inputs)[0]


def describe_type(variable: Variable) -> Any:
    """A hashable description of a type, without its long static lengths."""
    if type(variable.type) is not TensorType:
        return variable.type
    shape = tuple(length if (length or 0) <= MAX_STATIC_LENGTH else None for length in variable.type.shape)
    return variable.type.dtype, shape


def build_placeholder(description: Any) -> Variable:
    """A new variable of a type from `describe_type`."""
    if type(description) is tuple:
        return TensorType(*description)()
    return NoneConst if isinstance(description, NoneTypeT) else description()


@lru_cache(maxsize=1024)
def _get_template(build: Callable[..., Variable], key: Hashable, descriptions: tuple[Any, ...]) -> Template:
    inputs = list(map(build_placeholder, descriptions))
    return Template.from_graph(inputs, [build(key, *inputs)])
