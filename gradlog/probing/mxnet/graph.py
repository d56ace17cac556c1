"""Runs a symbol's graph node by node, so that each node's output can be tapped."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from gradlog.probing.mxnet.operators import inference_attributes, invoke
from gradlog.probing.taps import Taps

Node = dict[str, Any]

# Loss layers ignore the gradient handed to them. These compute the same values and do not.
_LOSS_LAYERS = {
    "SoftmaxOutput": "softmax",
    "LogisticRegressionOutput": "sigmoid",
    "LinearRegressionOutput": "_copy",
    "MAERegressionOutput": "_copy",
    "SVMOutput": "_copy",
    "MakeLoss": "_copy",
    "make_loss": "_copy",
}


class Graph:
    """A symbol whose layers are named by its nodes, after `prefix`."""

    def __init__(self, symbol: mx.sym.Symbol, prefix: str = "") -> None:
        self._symbol, self._prefix = symbol, prefix
        self._saved = json.loads(symbol.tojson(remove_amp_cast=False))
        self._nodes: list[Node] = self._saved["nodes"]
        self.layers = [prefix + node["name"] for node in self._nodes if node["op"] != "null"]
        self.variables = [node["name"] for node in self._nodes if node["op"] == "null"]
        self.output_names = [self._nodes[head[0]]["name"] for head in self._saved["heads"]]
        self.loss_layers = [node for node in self._nodes if node["op"] in _LOSS_LAYERS]
        labels = [self._nodes[i] for node in self.loss_layers for i, *_ in node["inputs"][1:]]
        self._labels = {label["name"] for label in labels}

    def is_label(self, name: str) -> bool:
        return name in self._labels or name.endswith("label")

    def run(
        self,
        values: Mapping[str, NDArray],
        taps: Taps,
        loss_layer: Callable[[Node, list[NDArray]], NDArray] | None = None,
    ) -> list[NDArray]:
        """The outputs. `loss_layer` stands in for each loss layer; by default, `prediction`."""
        results: list[list[Any] | _Missing] = []
        for node in self._nodes:
            if node["op"] == "null":
                name = node["name"]
                results.append([values[name]] if name in values else _Missing(name))
                continue
            arrays = [results[i][position] for i, position, *_ in node["inputs"]]
            if node["op"] in _LOSS_LAYERS:  # which do without their label
                arrays = arrays[:1] + [a for a in arrays[1:] if not isinstance(a, _Missing)]
            if missing := next((a for a in arrays if isinstance(a, _Missing)), None):
                results.append(missing)
                continue
            if node["op"] in _LOSS_LAYERS:
                outputs = [(loss_layer or prediction)(node, arrays)]
            elif "subgraphs" in node:
                outputs = self._run_control_flow(node, arrays)
            else:
                shaped = {} if arrays else self._inferred_shape(node, values)
                outputs = invoke(node["op"], arrays, _attributes(node) | shaped)
            name = self._prefix + node["name"]
            results.append(taps.tap_layer(name, outputs) if taps.wants(name) else outputs)

        outputs = [results[i][position] for i, position, *_ in self._saved["heads"]]
        if missing := next((o for o in outputs if isinstance(o, _Missing)), None):
            raise ValueError(
                f"the symbol needs {missing.name!r}, which is neither a parameter nor among the "
                "inputs. Pass the inputs as a dict by name."
            )
        return outputs

    def _inferred_shape(self, node: Node, values: Mapping[str, NDArray]) -> dict[str, str]:
        """The shape of a constant, such as a first recurrent state, that leaves its batch open."""
        if "shape" not in _attributes(node):
            return {}
        internals = self._symbol.get_internals()
        known = {name: values[name].shape for name in internals.list_arguments() if name in values}
        shapes = internals.infer_shape_partial(**known)[1]
        entries = json.loads(internals.tojson(remove_amp_cast=False))["heads"]
        return {"shape": str(next(s for s, e in zip(shapes, entries) if self._nodes[e[0]] is node))}

    def _run_control_flow(self, node: Node, arrays: list[NDArray]) -> list[NDArray]:
        """A loop or branch holds graphs of its own, so it runs whole, as a graph of one node."""
        count = len(arrays)
        variables = [{"op": "null", "name": f"in{i}", "inputs": []} for i in range(count)]
        alone = _for_inference(node) | {"inputs": [[i, 0, 0] for i in range(count)]}
        graph = {
            "nodes": [*variables, alone],
            "arg_nodes": list(range(count)),
            "heads": [[count, i, 0] for i in range(int(node["attrs"]["num_outputs"]))],
            "attrs": self._saved["attrs"],
        }
        with mx.autograd.train_mode():
            outputs = mx.nd.CachedOp(mx.sym.load_json(json.dumps(graph)))(*arrays)
        return outputs if isinstance(outputs, list) else [outputs]


class _Missing:
    """Stands for every output of a node that needs a variable with no value."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getitem__(self, position: int) -> _Missing:
        return self


def prediction(node: Node, arrays: list[NDArray]) -> NDArray:
    """What a loss layer outputs, as an ordinary differentiable function."""
    scores, op = arrays[0], _LOSS_LAYERS[node["op"]]
    if op != "softmax":
        return invoke(op, [scores], {})[0]
    flags = {key for key, value in _attributes(node).items() if value.lower() in ("1", "true")}
    if flags & {"multi_output", "preserve_shape"}:
        return scores.softmax(axis=1 if "multi_output" in flags else -1)
    return scores.flatten().softmax().reshape_like(scores)


def own_loss(node: Node, arrays: list[NDArray]) -> NDArray:
    """A loss layer as it trains if it has its label; else its scores, which vary when summed."""
    if len(arrays) == len(node["inputs"]):
        return invoke(node["op"], arrays, _attributes(node))[0]
    return arrays[0] if node["op"] == "SoftmaxOutput" else prediction(node, arrays)


def _attributes(node: Node) -> dict[str, str]:
    return {k: v for k, v in node.get("attrs", {}).items() if not k.startswith("__")}


def _for_inference(node: Node) -> Node:
    changed = node | {"attrs": inference_attributes(node["op"], node.get("attrs", {}))}
    if "subgraphs" in node:
        changed["subgraphs"] = [
            graph | {"nodes": [_for_inference(inner) for inner in graph["nodes"]]}
            for graph in node["subgraphs"]
        ]
    return changed
