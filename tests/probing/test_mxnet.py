import json

import mxboard
import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradlog
from gradlog import probe
from tests.support.events import assert_histogram, logged


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)
    np.random.seed(0)


def normal(*shape):
    return nd.array(np.random.standard_normal(shape))


def stack(*layers, kind=nn.HybridSequential):
    net = kind()
    net.add(*layers)
    net.initialize(mx.init.Xavier())
    return net


def cnn(kind=nn.HybridSequential):
    layers = [nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("tanh"), nn.Dropout(0.5)]
    return stack(*layers, nn.MaxPool2D(2), nn.Dense(3), kind=kind)


def assert_slope(gradient, function, x, step=3e-3):
    """Central differences of sum(function) match, along the gradient and along a tilted line."""
    assert gradient.any()
    along = gradient / np.linalg.norm(gradient)
    noise = np.random.standard_normal(gradient.shape)
    for direction in (along, along + 0.5 * noise / np.linalg.norm(noise)):
        shift = nd.array(step * direction, dtype=x.dtype)
        rise = (function(x + shift) - function(x - shift)).asnumpy().sum(dtype=np.float64)
        assert rise / (2 * step) == pytest.approx((gradient * direction).sum(), rel=0.02)


def assert_slopes(result, net, x):
    """For a sequence of layers, against plain forward passes in predict mode."""
    layers = list(net)

    def through(part):
        def function(value):
            for layer in part:
                value = layer(value)
            return value

        return function

    assert list(result) == ["input", *map(str, range(len(layers)))]
    for done, name in enumerate(result):
        assert_slope(result[name], through(layers[done:]), through(layers[:done])(x))


def assert_same(result, expected):
    assert len(result) == len(expected)
    for (name, gradient), wanted in zip(result.items(), expected.values()):
        np.testing.assert_allclose(gradient, wanted, rtol=1e-4, atol=1e-6, err_msg=name)


def module_of(symbol, shape, label_names=None):
    module = mx.mod.Module(symbol, label_names=label_names)
    module.bind([("data", shape)], for_training=False)
    module.init_params(mx.init.Xavier())
    return module


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    mx.random.seed(0)
    net = gluon.model_zoo.vision.resnet18_v1(classes=10, prefix="net_")
    net.initialize(mx.init.Xavier(magnitude=6))
    net.hybridize()
    x = nd.random.normal(shape=(1, 3, 32, 32))
    net(x)
    for name, statistic in net.collect_params(".*running").items():
        low = 0.8 if name.endswith("var") else -0.2
        statistic.set_data(nd.random.uniform(low, low + 0.4, statistic.shape))
    prefix = str(tmp_path_factory.mktemp("resnet") / "resnet-18")
    net.export(prefix)
    module = mx.mod.Module.load(prefix, 0, label_names=None)
    module.bind([("data", x.shape)], for_training=False)
    return net, module, x


def with_nudges(symbol):
    """The symbol with a variable `nudge<i>` added to the output of its i-th operator."""
    graph, nodes, moved, names = json.loads(symbol.tojson()), [], {}, []
    for index, node in enumerate(graph["nodes"]):
        nodes.append(node | {"inputs": [[moved[i], *rest] for i, *rest in node["inputs"]]})
        if node["op"] != "null":
            inputs = [[len(nodes) - 1, 0, 0], [len(nodes), 0, 0]]
            nodes.append({"op": "null", "name": f"nudge{len(names)}", "inputs": []})
            nodes.append({"op": "elemwise_add", "name": f"add{index}", "inputs": inputs})
            names.append(node["name"])
        moved[index] = len(nodes) - 1
    variables = [i for i, node in enumerate(nodes) if node["op"] == "null"]
    graph = {"nodes": nodes, "arg_nodes": variables, "attrs": graph["attrs"]}
    return mx.sym.load_json(json.dumps(graph | {"heads": [[len(nodes) - 1, 0, 0]]})), names


def test_every_layer_of_a_resnet18_module_bound_for_inference_matches_finite_differences(resnet18):
    _, module, x = resnet18
    result = probe(module, x, output=3)

    symbol, names = with_nudges(module.symbol)
    executor = symbol.simple_bind(mx.cpu(), grad_req="null", data=x.shape)
    executor.copy_params_from(*module.get_params())
    assert list(result) == ["data", *names]
    assert len(names) > 60
    for name, variable in zip(result, ["data", *(f"nudge{i}" for i in range(len(names)))]):
        start = x if name == "data" else nd.zeros(result[name].shape)

        def score(value, variable=variable):
            return executor.forward(is_train=False, **{"data": x, variable: value})[0][:, 3].copy()

        assert_slope(result[name], score, start, step=0.02)
        executor.arg_dict[variable][:] = start


def test_a_hybridized_resnet18_agrees_with_its_checkpoint(resnet18):
    net, module, x = resnet18
    block, saved = probe(net, x), probe(module, x)
    np.testing.assert_allclose(block["input"], saved["data"], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(block["features.2"], saved["net_relu0_fwd"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("hybridized", ["no", "whole", "static", "children"])
def test_a_block_with_max_pooling_matches_finite_differences(hybridized):
    net = cnn(nn.Sequential if hybridized == "children" else nn.HybridSequential)
    x = normal(2, 2, 8, 8)
    if hybridized != "no":
        net.hybridize(static_alloc=hybridized == "static", static_shape=hybridized == "static")
    with autograd.record():
        net(x)
    assert_slopes(probe(net, x), net, x)


def test_a_pooling_only_block_matches_finite_differences():
    net, x = stack(nn.MaxPool2D(2), nn.AvgPool2D(2)), normal(1, 2, 8, 8)
    assert_slopes(probe(net, x.asnumpy().astype(np.float64)), net, x)


@pytest.mark.parametrize(
    "operator",
    [
        lambda F, x: F.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="max"),
        lambda F, x: F.Dropout(x, p=0.5),
        lambda F, x: F.LeakyReLU(x, act_type="rrelu")[0],
        lambda F, x: F.LRN(x, nsize=3, alpha=1.0),
    ],
    ids=["max_pooling", "dropout", "rrelu", "lrn"],
)
def test_operators_called_directly_run_as_in_inference(operator):
    net, x = stack(nn.HybridLambda(operator), nn.Dense(2)), normal(1, 4, 4, 4)
    net(x)
    assert_slopes(probe(net, x), net, x)


def test_python_code_sees_predict_mode_even_inside_a_recording():
    net = stack(nn.Lambda(lambda x: x * (5 if autograd.is_training() else 2)), kind=nn.Sequential)
    with autograd.record():
        assert probe(net, nd.ones(1))["input"] == 2
        assert autograd.is_training()
        assert autograd.is_recording()


def test_deferred_parameters_are_initialised_as_by_any_first_call():
    x, nets = normal(2, 2, 8, 8), []
    for first_call in (probe, lambda net, x: net(x).wait_to_read()):
        mx.random.seed(1)
        nets.append(cnn())
        nets[-1].hybridize()
        first_call(nets[-1], x)
    np.testing.assert_allclose(nets[0](x).asnumpy(), nets[1](x).asnumpy(), rtol=1e-6)


def test_a_recurrent_model_on_token_ids(tmp_path):
    net = stack(nn.Embedding(9, 4), gluon.rnn.LSTM(5, 2, dropout=0.5), nn.Dense(2))
    ids = nd.array([[1, 2], [3, 4], [5, 6]])
    result = probe(net, ids)
    assert_slope(result["0"], lambda x: net[2](net[1](x)), net[0](ids), step=0.05)
    assert "did not reach" in result.skipped["input"]
    assert "integers" in probe(net, ids.astype("int32")).skipped["input"]

    net.hybridize()
    net(ids)
    net.export(str(tmp_path / "lstm"))
    [embedded] = probe(tmp_path / "lstm", ids, layers="embedding*").values()
    np.testing.assert_allclose(embedded, result["0"], rtol=1e-5)


class Wired(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.relu = nn.Activation("relu")
        self.pair = nn.HybridLambda(lambda F, x: (x, 2 * x))
        self.idle = nn.Flatten()

    def hybrid_forward(self, F, a, unused=None, b=None):
        same, double = self.pair(self.relu(3 * self.relu(a)))
        return same * b, 5 * double


def test_reused_layers_tuple_outputs_and_inputs_by_name():
    inputs = {"b": nd.array([7]), "a": nd.array([1])}
    result = probe(Wired(), inputs)
    expected = {"b": 3, "a": 51, "relu": 51, "relu#2": 17, "pair[0]": 7, "pair[1]": 5}
    assert list(result.items()) == list(expected.items())
    assert "not called" in result.skipped["idle"]
    assert list(probe(Wired(), inputs, output=1).skipped) == ["b", "pair[0]", "idle"]
    with pytest.raises(ValueError, match="takes 'a', 'unused', 'b'; got 'c'"):
        probe(Wired(), {"c": nd.ones(1)})


def test_a_loss_per_sample_is_summed():
    net, x, labels = cnn(), normal(2, 2, 8, 8), nd.array([0, 2])

    def loss(out):
        return gluon.loss.SoftmaxCrossEntropyLoss()(out, labels)

    result = probe(net, x, loss=loss, layers=["0", "5"])
    assert list(result) == ["input", "0", "5"]
    assert_slope(result["input"], lambda x: loss(net(x)), x)


def test_a_float16_block_takes_numpy_input():
    net = stack(nn.Activation("relu"), nn.PReLU())
    net.cast("float16")
    gradient = probe(net, np.array([[-1.0, 2.0]]))["input"]
    assert (gradient.dtype, gradient.tolist()) == (np.float16, [[0, 1]])


def test_a_block_in_numpy_mode():
    with mx.util.np_shape(True), mx.util.np_array(True):
        net, x = cnn(), np.random.standard_normal((2, 2, 8, 8))
        gradient = probe(net, x, output=1)["input"]
        along = gradient / np.linalg.norm(gradient)
        up, down = (
            net(mx.np.array(x + s * along, "float32")).asnumpy()[:, 1] for s in (3e-3, -3e-3)
        )
    assert (up - down).sum() / 6e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.02)


@pytest.fixture
def exported(tmp_path):
    net, x = cnn(), normal(2, 2, 8, 8)
    net.hybridize()
    net(x)
    prefix = str(tmp_path / "my [best] model-0001")
    net.export(prefix, 7)
    return net, x, prefix


def test_every_way_of_naming_a_checkpoint(exported, tmp_path):
    net, x, prefix = exported
    expected = probe(net, x)
    assert_same(probe(prefix, x, epoch=7), expected)
    for model in [
        prefix,
        (prefix, 7),
        tmp_path / f"{prefix}-symbol.json",
        f"{prefix}-0007.params",
        mx.model.load_checkpoint(prefix, 7),
        mx.mod.Module.load(prefix, 7, label_names=None),
    ]:
        assert_same(probe(model, x.asnumpy()), expected)


def test_a_checkpoint_that_is_ambiguous_missing_or_damaged_is_explained(exported):
    _, x, prefix = exported
    with open(f"{prefix}-0009.params", "wb") as file:
        file.write(b"half written")
    with pytest.raises(ValueError, match=r"among \[7, 9\], with epoch="):
        probe(prefix, x)
    with pytest.raises(FileNotFoundError, match=r"0008.params'; saved epochs: \[7, 9\]"):
        probe(prefix, x, epoch=8)
    with pytest.raises(ValueError, match=r"epoch 9 of .* is damaged"):
        probe(prefix, x, epoch=9)
    with pytest.raises(ValueError, match="no input 'image'; it takes 'data'"):
        probe(prefix, {"image": x}, epoch=7)
    with pytest.raises(ValueError, match="takes 'data'; got 2 inputs"):
        probe(prefix, (x, x), epoch=7)


def test_a_symbol_block_shows_its_nodes_alone_and_inside_a_block(exported):
    net, x, prefix = exported
    block = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", "data", f"{prefix}-0007.params")
    expected = probe(prefix, x)
    assert_same(probe(block, {"data": x}), probe(net, x))
    outer = nn.HybridSequential()
    outer.add(block)
    outer.hybridize()
    result = probe(outer, x)
    assert list(result.layers) == [f"0.{name}" for name in expected.layers]
    assert_same(result, expected)


def test_a_symbol_block_with_deferred_parameters():
    data = mx.sym.var("data")
    block = gluon.SymbolBlock(mx.sym.FullyConnected(data, num_hidden=2, name="fc"), data)
    block.initialize()
    gradient = probe(block, nd.ones((1, 3)))["input"]
    np.testing.assert_allclose(gradient[0], block.params["fc_weight"].data().asnumpy().sum(0))


def test_a_softmax_output_head():
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
    module = module_of(mx.sym.SoftmaxOutput(scores, name="softmax"), (2, 4), ["softmax_label"])
    x, labels = normal(2, 4), nd.array([2, 0])
    p = module.predict(x).asnumpy()

    assert probe(module, x)["fc"].tolist() == [[1, 1, 1]] * 2
    assert "before SoftmaxOutput" in probe(module, x).target
    by_class = probe(module, x, output=1)["fc"]
    np.testing.assert_allclose(by_class, p[:, [1]] * (np.eye(3)[1] - p), rtol=1e-5)
    for result in [
        probe(module, x, loss=lambda out: -nd.pick(out, labels).log()),
        probe(module, {"data": x, "softmax_label": labels.asnumpy()}),
        probe(module, (x, labels)),
        probe(module, mx.io.DataBatch([x], [labels])),
    ]:
        np.testing.assert_allclose(result["fc"], p - np.eye(3)[[2, 0]], rtol=1e-4)


@pytest.mark.parametrize(
    "head",
    [
        lambda x: mx.sym.SoftmaxOutput(x, name="head"),
        lambda x: mx.sym.SoftmaxOutput(x, multi_output=True, name="head"),
        lambda x: mx.sym.SoftmaxOutput(x, preserve_shape=True, name="head"),
        lambda x: mx.sym.LogisticRegressionOutput(x, name="head"),
        lambda x: mx.sym.LinearRegressionOutput(x, name="head"),
        lambda x: mx.sym.MakeLoss(x) + mx.sym.var("head_label"),
    ],
)
def test_loss_layers_pass_the_chosen_gradient_on(head):
    symbol, x, weights = head(mx.sym.var("data")), normal(2, 3, 4), normal(2, 3, 4)
    executor = symbol.simple_bind(mx.cpu(), data=x.shape)
    inputs = {"data": x, "head_label": executor.arg_dict["head_label"]}
    result = probe((symbol, {}, {}), inputs, loss=lambda out: out * weights)
    assert_slope(result["data"], lambda x: executor.forward(data=x)[0] * weights, x)


def test_a_symbol_with_several_inputs_and_outputs():
    a, b = mx.sym.var("a"), mx.sym.var("b")
    halves = mx.sym.split(a, 2, name="halves")
    both = [mx.sym.elemwise_mul(halves[0], b, name="product"), mx.sym.negative(b, name="minus")]
    model, inputs = (mx.sym.Group(both), {}, {}), {"a": nd.array([[2, 3]]), "b": nd.array([[5]])}
    for output in (0, "product"):
        result = probe(model, inputs, output=output)
        expected = {"a": [[5, 0]], "b": [[2]], "halves[0]": [[5]], "product": [[1]]}
        assert {name: gradient.tolist() for name, gradient in result.items()} == expected
        assert list(result.skipped) == ["halves[1]", "minus"]
    with pytest.raises(ValueError, match="holds 'product', 'minus'"):
        probe(model, inputs, output="sum")
    with pytest.raises(ValueError, match="pass a dict of 'a', 'b'"):
        probe(model, list(inputs.values()))
    with pytest.raises(ValueError, match="needs 'b'"):
        probe(model, {"a": inputs["a"]})


def unrolled(data):
    return mx.rnn.LSTMCell(3).unroll(2, data, merge_outputs=True)[0]


def looped(data):
    def body(row, state):
        return mx.sym.Dropout(mx.sym.tanh(row + state), p=0.5), row * state

    return mx.sym.contrib.foreach(body, data, mx.sym.ones((2, 4)))[0]


@pytest.mark.parametrize("build", [unrolled, looped])
def test_recurrent_symbols(build):
    module, x = module_of(build(mx.sym.var("data")), (3, 2, 4)), normal(3, 2, 4)
    assert_slope(probe(module, x)["data"], lambda x: module.predict(x).copy(), x)


def test_a_bucketing_module_is_probed_at_its_present_bucket():
    module = mx.mod.BucketingModule(lambda key: (mx.sym.var("data") * key, ["data"], None), 3)
    module.bind([("data", (1, 1))], for_training=False)
    module.init_params()
    module.switch_bucket(2, [("data", (1, 1))])
    assert probe(module, nd.ones((1, 1)))["data"] == 2


def test_a_module_without_parameters_is_explained():
    with pytest.raises(ValueError, match="init_params"):
        probe(mx.mod.Module(mx.sym.var("data") * 2, label_names=None), nd.ones(1))


def train(probing, logdir, **options):
    mx.random.seed(0)
    net, x = cnn(), nd.random.normal(shape=(2, 2, 8, 8))
    if not options:
        net.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    with gradlog.GradLogger(logdir, **options).attach(net):
        for _ in range(3):
            with autograd.record():
                loss = net(x).square().sum()
            probing(net, x)
            loss.backward()
            probing(net, x)
            trainer.step(2)
    return logged(logdir), [p.data().asnumpy().tolist() for p in net.collect_params().values()]


@pytest.mark.parametrize("options", [{}, {"activations": True}])
def test_training_and_its_log_are_the_same_with_and_without_probes(tmp_path, options):
    plain = train(lambda net, x: None, tmp_path / "plain", **options)
    assert len(plain[0]) == 3
    assert train(probe, tmp_path / "probed", **options) == plain


def test_a_block_is_left_as_it_was_even_when_the_loss_raises():
    net, x = cnn(), normal(2, 2, 8, 8)
    net.hybridize()
    with autograd.record():
        net(x).backward()

    def everything():
        parameters = net.collect_params().values()
        arrays = [p.data() for p in parameters]
        arrays += [p.grad() for p in parameters if p.grad_req != "null"]
        return [dict(vars(block)) for block in [net, *net]], [a.asnumpy().tolist() for a in arrays]

    before = everything()
    mx.random.seed(3)
    probe(net, x)
    with pytest.raises(ZeroDivisionError):
        probe(net, x, loss=lambda out: 1 / 0)
    drawn = nd.random.uniform().asscalar()
    mx.random.seed(3)
    assert drawn == nd.random.uniform().asscalar()
    assert everything() == before
    assert x.grad is None
    with autograd.record():
        assert not nd.Dropout(nd.ones(100)).asnumpy().all()


@pytest.mark.parametrize("make", [str, lambda logdir: mxboard.SummaryWriter(logdir, verbose=False)])
def test_a_writer_gets_one_record_of_inputs_and_layers(tmp_path, make):
    writer = make(str(tmp_path))
    result = probe(cnn(), normal(2, 2, 8, 8), writer=writer, step=7)
    [one] = logged(tmp_path)
    assert (one.step, one.notes["when"]) == (7, "probe")
    assert one.names("activation_gradients") == list(result)
    for name, gradient in result.items():
        assert_histogram(one.histograms[f"activation_gradients/{name}"], gradient)
    if make is not str:
        writer.close()
