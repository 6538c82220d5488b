"""A fitted learner as a plain module of one bag."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchmil.core.bags import Bags

# Turn a function of tensors into a module that holds nothing but tensors and torch's own operations.


aten = torch.ops.aten
_MADE_BESIDE = {
    aten.zeros.default: aten.new_zeros.default,
    aten.ones.default: aten.new_ones.default,
    aten.full.default: aten.new_full.default,
    aten.empty.memory_format: aten.new_empty.default,
}


class _Call(nn.Module):
    def __init__(self, function: Callable[..., object], owner: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.owner = owner

    def forward(self, *inputs: Tensor) -> object:
        return self.function(*inputs)


def export_program(module: nn.Module, examples: Sequence[Tensor]) -> torch.export.ExportedProgram:
    """With the first axis free in every input that has more than one axis. That axis counts the instances."""
    count = torch.export.Dim.DYNAMIC
    shapes = torch.export.ShapesCollection()
    for example in examples:
        shapes[example] = {0: count} if example.ndim > 1 else None
    return torch.export.export(module, tuple(examples), dynamic_shapes=shapes, strict=False)


def traced(function: Callable[..., object], owner: nn.Module, examples: Sequence[Tensor]) -> fx.GraphModule:
    """The function as a graph, with a copy of whatever it needs of its ``owner``'s state.

    What does not depend on the inputs is worked out now. The graph follows its first input's device.
    """
    with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
        program = export_program(_Call(function, owner), examples).run_decompositions({})
        source = program.module(check_guards=False)
        graph, constants = _fold_constants(source)
    _follow_device(graph)
    module = fx.GraphModule(constants, graph, "TracedModule")
    return module.eval()


def _fold_constants(source: fx.GraphModule) -> tuple[fx.Graph, dict[str, Tensor]]:
    """The part of a graph that depends on its inputs, and the values that the rest hands to it."""
    interpreter = fx.Interpreter(source, garbage_collect_values=False)
    known = interpreter.env
    graph = fx.Graph()
    copies: dict[fx.Node, object] = {}
    constants: dict[str, Tensor] = {}

    def copy_of(node: fx.Node) -> object:
        if node not in copies and isinstance(known[node], Tensor):
            name = f"constant_{len(constants)}"
            constants[name] = known[node].detach().clone(memory_format=torch.contiguous_format)
            copies[node] = graph.get_attr(name)
            copies[node].meta = {"dtype": constants[name].dtype}  # type: ignore[attr-defined]
        return copies.get(node, known.get(node))

    source.graph.eliminate_dead_code()
    for node in source.graph.nodes:
        if "assert" in str(node.target) and node.op == "call_function":
            continue  # these would tie the graph to the examples' device and sizes
        if node.op in ("get_attr", "call_function") and all(each in known for each in node.all_input_nodes):
            known[node] = interpreter.run_node(node)
        else:
            copies[node] = graph.node_copy(node, copy_of)  # type: ignore[arg-type]
            copies[node].meta = {"dtype": getattr(node.meta.get("val"), "dtype", None)}  # type: ignore[attr-defined]
    graph.eliminate_dead_code()
    return graph, constants


def _follow_device(graph: fx.Graph) -> None:
    """Let the module be moved, also once it is exported: name no device, and rely on no device's strides."""
    first = graph.find_nodes(op="placeholder")[0]
    for node in list(graph.nodes):
        if node.target is aten.view.default:
            node.target = aten.reshape.default
        if "device" not in node.kwargs:
            continue
        if node.target in _MADE_BESIDE:
            node.target = _MADE_BESIDE[node.target]
            node.args = first, *node.args
            node.update_kwarg("dtype", node.kwargs.get("dtype") or node.meta["dtype"])
        if node.args[0] in node.all_input_nodes and node.args[0].meta["dtype"] is not None:  # type: ignore[union-attr]
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
        else:  # it is made on the CPU, and then moved
            node.update_kwarg("device", torch.device("cpu"))
            with graph.inserting_before(node.next):
                like = graph.call_function(
                    aten.new_empty.default, (first, [0]), {"dtype": node.meta["dtype"]}
                )
                moved = graph.call_function(aten.type_as.default, (node, like))
            moved.meta = node.meta
            node.replace_all_uses_with(moved, lambda user, moved=moved: user is not moved)  # type: ignore[misc]


# The module of one bag.

_EXAMPLE_SIZE = 7
_BANDS = 3


def example_inputs(learner: Any, *, areas: bool = False, coords: bool = False) -> dict[str, Tensor]:
    """What `single_bag_module` takes, in order."""
    like = learner.thresholds_
    shapes = {
        "features": (_EXAMPLE_SIZE, learner.n_features_in_),
        "areas": (_EXAMPLE_SIZE, _BANDS) if areas else None,
        "coords": (_EXAMPLE_SIZE, 2) if coords else None,
        "covariates": (learner.n_covariates,) if learner.n_covariates else None,
    }
    return {name: like.new_ones(shape) for name, shape in shapes.items() if shape}


def answer_one(learner: Any, names: Sequence[str], inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The learner's own prediction, in a form that can be traced for any size of bag."""
    given = dict(zip(names, inputs))
    x = given["features"]
    bag = Bags.unchecked(
        x, x.new_full((1,), x.shape[0], dtype=torch.long), given.get("coords"), given.get("areas")
    )
    per_term, instances = learner.predict_terms_and_instances(bag)
    values = learner.fuse(per_term, given.get("covariates", x.new_zeros(0)).double()[None])
    if learner.task.grades is not None:
        values = learner.scale_.probabilities(values).float()
    return values[0], learner.shown(instances)


def single_bag_module(learner: Any, *, areas: bool, coords: bool) -> nn.Module:
    examples = example_inputs(learner, areas=areas, coords=coords)
    return traced(
        lambda *inputs: answer_one(learner, list(examples), inputs), learner, list(examples.values())
    )
