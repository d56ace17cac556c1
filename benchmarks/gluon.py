"""One logged step of a Gluon ResNet-18, flushed to its file, beside a loop over MXBoard."""

import tempfile
from collections.abc import Iterator

import mxboard
import mxnet as mx

from benchmarks.measure import (
    median_seconds,
    milliseconds,
    peak_growth_megabytes,
    print_table,
    verdict,
)
from gradlog import GradLogger


def rows(net: mx.gluon.Block, sw: mxboard.SummaryWriter) -> Iterator[list[str]]:
    trainable = {name: p for name, p in net.collect_params().items() if p.grad_req != "null"}

    def peer_step() -> None:
        for name, parameter in trainable.items():
            sw.add_histogram(name, parameter.grad(), 0, bins=1000)
        sw.flush()

    peer = median_seconds(peer_step, 5)
    yield ["MXBoard's `add_histogram` loop, `bins=1000`", milliseconds(peer), ""]
    for label, bins in (("gradlog through MXBoard", None), ("The same with `bins=1000`", 1000)):
        with GradLogger(sw, bins=bins) as logger:
            ours = median_seconds(lambda: (logger.log(net), sw.flush()), 31)
        result = f"{milliseconds(ours)}, **{peer / ours:.0f}x** faster"
        yield [label, result, verdict("5x", peer / ours >= 5)]
    yield summing_scratch(sw)


def summing_scratch(sw: mxboard.SummaryWriter) -> list[str]:
    net = mx.gluon.nn.Dense(10_000, in_units=25_000, use_bias=False)
    net.initialize(mx.init.One(), [mx.cpu(0), mx.cpu(1)])
    mx.nd.waitall()
    with GradLogger(sw) as logger:
        peak = peak_growth_megabytes(lambda: (logger.log(net), sw.flush()))
    label = "Scratch memory, 1 GB gradient summed over two contexts"
    return [label, f"{peak:.1f} MB", verdict("64 MB", peak < 64)]


def main() -> None:
    mx.random.seed(0)
    net = mx.gluon.model_zoo.vision.resnet18_v1()
    net.initialize(mx.init.Xavier())
    net.hybridize()
    with mx.autograd.record():
        scores = net(mx.nd.random.normal(shape=(4, 3, 224, 224)))
        mx.gluon.loss.SoftmaxCrossEntropyLoss()(scores, mx.nd.arange(4)).backward()
    with (
        tempfile.TemporaryDirectory() as directory,
        mxboard.SummaryWriter(directory, verbose=False) as sw,
    ):
        print_table([f"Gluon ResNet-18, MXNet {mx.__version__}", "Result", "Target"], rows(net, sw))


if __name__ == "__main__":
    main()
