"""Probes a symbol with its parameters: a Module or a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx

from gradlog.nesting import arrays
from gradlog.notices import listed
from gradlog.probing.checkpoints import Checkpoint
from gradlog.probing.mxnet.graph import Graph, own_loss, prediction
from gradlog.probing.mxnet.operators import differentiable_inference
from gradlog.probing.mxnet.taps import MXNetTaps
from gradlog.probing.taps import Taps, arguments
from gradlog.probing.target import Target


class _Outputs(list[Any]):
    """Several outputs, which `output=` picks by position or, as in a named tuple, by name."""

    _fields: Sequence[str]


def probe_checkpoint(checkpoint: Checkpoint, inputs: Any, target: Target, layers: Any) -> Taps:
    try:
        loaded = mx.model.load_checkpoint(*checkpoint)
    except (mx.MXNetError, ValueError) as error:
        raise ValueError(
            f"epoch {checkpoint.epoch} of {checkpoint.prefix!r} is damaged, or was not written "
            f"by export or save_checkpoint: {str(error).strip().splitlines()[-1]}"
        ) from error
    return probe_symbol(loaded, inputs, target, layers)


def probe_module(module: Any, inputs: Any, target: Target, layers: Any) -> Taps:
    if not module.params_initialized:
        raise ValueError("the Module has no parameters yet: call init_params or set_params first")
    return probe_symbol(
        (module.symbol, *module.get_params()), inputs, target, layers, module.data_names
    )


def probe_symbol(
    model: Any, inputs: Any, target: Target, layers: Any, data_names: Sequence[str] | None = None
) -> Taps:
    symbol, weights, statistics = model
    graph, parameters = Graph(symbol), weights | statistics
    given = _by_name(inputs, graph, parameters, data_names)
    labels = {name: given.pop(name) for name in list(given) if graph.is_label(name)}

    context = next((a.ctx for a in arrays(given, mx.nd.NDArray).values()), mx.current_context())
    taps = MXNetTaps(layers, context, (weights[n] for n in graph.variables if n in weights))
    taps.offer(dict.fromkeys(graph.layers, True))
    with mx.autograd.pause():
        values = {name: array.copyto(context) for name, array in parameters.items()}
        values |= {name: mx.nd.array(label, context) for name, label in labels.items()}

    if graph.loss_layers and not target.chosen:
        if labels:
            target.description = "the symbol's own loss"
        elif any(node["op"] == "SoftmaxOutput" for node in graph.loss_layers):
            target.description = "the sum of the outputs, taken before SoftmaxOutput"
        target.sums_outputs = False
    with context, differentiable_inference():
        values |= taps.tap_inputs(given)
        outputs = _Outputs(graph.run(values, taps, prediction if target.chosen else own_loss))
        outputs._fields = graph.output_names
        taps.differentiate(outputs if len(outputs) > 1 else outputs[0], target)
    return taps


def _by_name(
    inputs: Any, graph: Graph, parameters: dict[str, Any], data_names: Sequence[str] | None
) -> dict[str, Any]:
    free = [name for name in graph.variables if name not in parameters]
    labels = sorted(filter(graph.is_label, free))
    data = list(data_names or sorted(set(free) - set(labels)))
    if isinstance(inputs, mx.io.DataBatch):
        return dict(zip(data, inputs.data)) | dict(zip(labels, inputs.label or ()))
    given = arguments(inputs)
    if isinstance(given, dict):
        if unknown := [name for name in given if name not in free]:
            raise ValueError(f"the symbol has no input {listed(unknown)}; it takes {listed(free)}")
        return given
    if len(given) not in (len(data), len(data) + len(labels)):
        raise ValueError(f"the symbol takes {listed(data, 10)}; got {len(given)} inputs")
    if len(data) > 1 and data_names is None and data != [f"data{i}" for i in range(len(data))]:
        raise ValueError(
            f"a checkpoint keeps no order of inputs: pass a dict of {listed(data, 10)}"
        )
    return dict(zip(data + labels, given))
