import gc
import subprocess
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import ggmlops as gg
import torch_models
import torch_samples
from ggmlops import extend
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.interop import pytorch
from ggmlops.interop.builder_calls import builder_call
from ggmlops.interop.ggml_forms import for_ggml
from ggmlops.interop.upstream import RELEASED
from support import iota
from torch_models import in_real_ggml, in_torch, worst

QUICK = ["llama", "bert", "swin", "mobilenet_v2", "wav2vec2", "deepseek_ocr2", "unet"]
EVERY = [*torch_models.ARCHITECTURES, "deepseek_ocr2", "vae_decoder", "unet"]


class Of(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, **self.parts)


def small(name):
    return getattr(torch_models, name)() if hasattr(torch_models, name) else torch_models.architecture(name)


def by_references(graph, inputs):
    return evaluate(graph.outputs, {graph.inputs[name]: each for name, each in inputs.items()})


def ops_of(graph):
    return Counter(node.op.name for node in graph.nodes if node.computes)


def imported(function, *shape, **parts):
    """The ops of the graph, once it has given PyTorch's values."""
    torch.manual_seed(0)
    module, x = torch_models.randomised(Of(function, **parts)), torch.randn(shape)
    graph = gg.from_torch(module, (x,))
    assert worst(by_references(graph, {"x": x}), in_torch(module, {"x": x})) < 1e-10
    return ops_of(graph)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if x in QUICK else pytest.mark.large) for x in EVERY]
)
def test_an_architecture_matches_here_and_in_real_ggml(name, libggml, tmp_path):
    model, inputs = small(name)
    graph, wanted = gg.from_torch(model, (), inputs), in_torch(model, inputs)
    assert worst(by_references(graph, inputs), wanted) < 1e-9
    assert worst(in_real_ggml(graph, inputs, tmp_path, libggml), wanted) < 1e-6


@pytest.mark.large
@pytest.mark.parametrize("name", ["deepseek_ocr2", "vae_decoder", "unet"])
def test_an_architecture_on_each_backend(name, device):
    model, inputs = small(name)
    results = gg.compute(gg.from_torch(model, (), inputs), inputs, device=device, fallback="allow")
    assert worst(results, in_torch(model, inputs)) < 1e-6


def test_a_decoder_is_the_graph_that_one_would_write():
    model, inputs = small("llama")
    graph = gg.from_torch(model, (), inputs)
    layers = {"RMS_NORM": 5, "MUL": 5, "MUL_MAT": 14, "ROPE": 4, "FLASH_ATTN_EXT": 2, "SWIGLU": 2, "ADD": 4}
    assert ops_of(graph) == {"GET_ROWS": 1, **layers}
    assert graph.tensors["layers.1.mlp.down_proj"].src[0] is graph.tensors["layers.1.mlp.down_proj.weight"]
    assert list(graph.inputs) == ["input_ids"] and graph.outputs[0].shape == (2, 12, 32)


@pytest.mark.slow
def test_a_tiling_decoder_shifts_with_its_input_and_falls_back_on_pad_alone():
    model, inputs = small("vae_decoder")
    graph = gg.from_torch(model, (), inputs)
    (plain,), (shifted,) = (
        by_references(graph, {"sample": inputs["sample"].roll((k, 2 * k), (2, 3))}) for k in (0, 1)
    )
    assert nmse(shifted, np.roll(plain, (2, 4), (2, 3))) < 1e-10
    from ggmlops.planning.placement import place
    from ggmlops.runtime.discovery import targets

    assert {each.node.op.name for each in place(graph.nodes, targets("opencl")).fallbacks} == {"PAD"}
    assert place(graph.nodes, targets("opencl"), rewrite=True).fallbacks == []


def test_a_batch_norm_is_folded():
    found = imported(
        lambda x, conv, norm: norm(conv(x)), 2, 3, 5, 5, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4)
    )
    assert found == {"CONV_2D": 1, "ADD": 1}


def test_views_cost_no_copy_and_many_axes_are_folded():
    assert imported(lambda x: x.permute(2, 0, 1)[1:, :, ::2].unsqueeze(1).tanh(), 3, 4, 5) == {"TANH": 1}
    assert imported(lambda x: x.view(2, 3, 2, 2, 2, 5).permute(0, 1, 3, 2, 4, 5).reshape(-1, 5), 48, 5) == {
        "CONT": 1
    }
    assert imported(lambda x: x.view(2, 3, 2, 3, 2, 3).permute(5, 3, 1, 4, 2, 0).flatten(), 216).keys() == {
        "CONT"
    }
    assert imported(lambda x: x.view(3, 3, 3, 3, 3)[1:, 1:, 1:, 1:, 1:].flatten(), 243) == {"GET_ROWS": 1}


def test_a_choice_hides_what_is_not_finite():
    imported(lambda x: torch.where(x > 0, x.log(), 1 / (x - x)).clamp(-9, 9), 4, 5)


def test_f16_reaches_attentions_keys_and_values():
    model, inputs = small("bert")
    graph = gg.from_torch(model, (), inputs, type="f16")
    attending = [node for node in graph.nodes if node.op.name == "FLASH_ATTN_EXT"]
    assert [[each.type for each in node.src[:3]] for node in attending] == [["f32", "f16", "f16"]] * 2
    assert 1e-10 < worst(by_references(graph, inputs), in_torch(model, inputs)) < 1e-5


def test_queries_that_are_also_the_keys_stay_f32():
    module = Of(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
    graph = gg.from_torch(module, (torch.ones(1, 2, 5, 8),), type="f16")
    (node,) = (each for each in graph.nodes if each.op.name == "FLASH_ATTN_EXT")
    assert [each.type for each in node.src[:3]] == ["f32", "f16", "f16"]


@pytest.mark.parametrize(
    ("gain", "types"), [(1, ["f32", "f16", "f16"]), (1e6, ["f32"] * 3), (1e-6, ["f32"] * 3)]
)
def test_columns_are_cast_only_where_the_weights_prove_that_they_fit_f16(gain, types):
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32, bias=False) for _ in range(3)]
    module = nn.Sequential(layers[0], nn.LayerNorm(32), layers[1], nn.GELU(), layers[2])
    nn.init.constant_(module[1].weight, gain)
    x = torch.randn(256, 32) * 1e6
    graph = gg.from_torch(module, (x,), type="f16")
    assert [each.src[1].type for each in graph.nodes if each.op.name == "MUL_MAT"] == types
    assert nmse(by_references(graph, {"input": x})[0], module(x).detach().numpy()) < 1e-6


def test_attention_after_a_norm_takes_one_cast_of_its_projection():
    def attend(x, norm, qkv):
        q, k, v = qkv(norm(x)).reshape(2, 128, 3, 2, 8).permute(2, 0, 3, 1, 4).reshape(3, 4, 128, 8)
        return nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])

    torch.manual_seed(0)
    module, x = Of(attend, norm=nn.LayerNorm(16), qkv=nn.Linear(16, 48)), torch.randn(2, 128, 16)
    graph = gg.from_torch(module, (x,), type="f16")
    assert [each.type for each in graph.nodes if each.op.name == "CPY"] == ["f16", "f16", "f32"]
    assert nmse(by_references(graph, {"x": x})[0], module(x).detach().numpy()) < 1e-6


@pytest.mark.parametrize(("padding", "type"), [(None, "f16"), (-1e4, "f32")])
def test_a_mask_with_a_constant_in_it_is_not_cast(padding, type):
    def attend(x, norm, bias):
        mask = bias(norm(x))
        mask = mask + torch.full((256, 256), padding) if padding else mask
        return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=mask)

    torch.manual_seed(0)
    module, x = Of(attend, norm=nn.LayerNorm(16), bias=nn.Linear(16, 256, bias=False)), torch.randn(256, 16)
    graph = gg.from_torch(module, (x,), type="f16")
    assert [each.src[3].type for each in graph.nodes if each.op.name == "FLASH_ATTN_EXT"] == [type]
    assert nmse(by_references(graph, {"x": x})[0], module(x).detach().numpy()) < 1e-6


def test_a_sum_of_two_orders_comes_in_the_plain_one():
    module, x = Of(lambda x: x.sin().t() + x.cos()), torch.rand(3, 3)
    graph = gg.from_torch(module, (x,))
    assert graph.outputs[0].op.name == "ADD"
    assert all(each.layout.is_contiguous for each in graph.outputs[0].src)
    np.testing.assert_allclose(by_references(graph, {"x": x})[0], module(x), rtol=1e-6)


def test_a_write_into_a_view_is_seen_through_its_base():
    def write(x):
        y = x * 2
        y[:, 1:3] += x[:, :2]
        return y

    imported(write, 3, 4)


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("dropout", [nn.Dropout().eval(), nn.Dropout(0), nn.Dropout1d().eval()], ids=repr)
def test_a_write_into_an_idle_dropouts_result_is_seen_through_its_source(dropout, is_exported):
    def write(x, dropout):
        x = x * 2
        dropout(x).add_(1)
        return x

    module, x = Of(write, dropout=dropout), torch.ones(1, 1, 2)
    graph = gg.from_torch(torch.export.export(module, (x,)) if is_exported else module, (x,))
    assert by_references(graph, {"x": x})[0].tolist() == module(x).tolist() == [[[3, 3]]]


def test_a_saved_program_keeps_such_a_write(tmp_path):
    def write(x):
        y = torch.zeros(2, 4)
        y[:, :2] = x
        return y + 1

    x = torch.full((2, 2), 5.0)
    torch.export.save(torch.export.export(Of(write), (x,)), tmp_path / "m.pt2")
    assert by_references(pytorch.load_program(tmp_path / "m.pt2"), {"x": x})[0].tolist() == [[6, 6, 1, 1]] * 2


class Three(nn.Module):
    def forward(self, a, B, c):
        return c * 100 + B * 10 + a


def test_inputs_keep_their_names_and_order_though_one_example_serves_all():
    graph = gg.from_torch(Three(), (torch.zeros(1),) * 3)
    assert list(for_ggml(graph).inputs) == ["a", "B", "c"]
    assert by_references(graph, {"a": [1], "B": [2], "c": [3]})[0] == 321


def test_state_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    with pytest.raises(gg.GraphError, match="the module changes total"):
        gg.from_torch(Counting().eval(), (torch.ones(2),))


def test_a_dynamic_program_takes_the_sizes_that_it_was_traced_for():
    module = Of(lambda x: x * 2 if x.shape[0] > 4 else x * 3)
    program = torch.export.export(module, (torch.ones(8),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert gg.from_torch(program, (torch.ones(5),)).outputs[0].shape == (5,)
    with pytest.raises(gg.GraphError, match=r"from 5 to .* got \(3,\)"):
        gg.from_torch(program, (torch.ones(3),))


def test_a_cast_that_would_wrap_is_refused():
    with pytest.raises(gg.GraphError, match="uint8"):
        gg.from_torch(Of(lambda x: x.to(torch.uint8).float()), (torch.tensor([300]),))
    imported(lambda x: (x > 0).to(torch.uint8).float() + x.sort(stable=True, descending=True)[0], 5)


def test_all_that_cannot_be_imported_is_reported_at_once():
    module = Of(lambda x, inner: inner(x.erfinv()).lgamma(), inner=nn.Dropout())
    with pytest.raises(gg.GraphError) as refused:
        gg.from_torch(module, (torch.rand(3),))
    lines = str(refused.value).splitlines()[1:-1]
    assert [line.split(":")[0].strip() for line in lines] == ["aten.erfinv", "aten.dropout", "aten.lgamma"]
    assert (
        "eval()" in lines[1] and lines[1].endswith("in parts.inner") and all(".py:" in each for each in lines)
    )


def test_a_rule_of_ones_own(monkeypatch):
    monkeypatch.setitem(pytorch.own_rules, "aten.tan", None)
    extend.register_torch_rule(torch.ops.aten.tan, lambda x: gg.sin(x) / gg.cos(x))
    assert imported(lambda x: x.T.tan(), 2, 3)["DIV"] == 1
    monkeypatch.setitem(pytorch.own_rules, "aten.silu", lambda x: x * gg.sigmoid(x))
    assert imported(lambda x: nn.functional.silu(x) * x, 3) == {"SIGMOID": 1, "MUL": 2}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((len, (torch.ones(2),)), "needs an nn.Module"),
        ((nn.ReLU(), torch.ones(2)), "args must be a tuple"),
        ((nn.ReLU(), (torch.ones(2).double(),)), "float64"),
        ((Of(lambda x: x if x.sum() > 0 else -x), (torch.ones(2),)), "torch.export cannot trace Of"),
    ],
)
def test_bad_arguments_are_named(given, words):
    with pytest.raises(gg.GraphError, match=words):
        gg.from_torch(*given)


def test_another_length_shares_the_weights_until_they_change():
    layer = nn.Linear(64, 4)
    short, long = (gg.from_torch(layer, (torch.ones(n, 64),), type="q8_0") for n in (2, 9))
    assert short.tensors["weight"] is long.tensors["weight"] and short.tensors["weight"].type == "q8_0"
    before = short.tensors["bias"].numpy()
    layer.bias.data += 1
    again = gg.from_torch(layer, (torch.ones(2, 64),))
    del layer
    gc.collect()
    np.testing.assert_array_equal(
        [short.tensors["bias"].numpy(), again.tensors["bias"].numpy()], [before, before + 1]
    )


@pytest.mark.parametrize(
    "part", [pytest.param(k, marks=pytest.mark.large if k else pytest.mark.slow) for k in range(8)]
)
def test_pytorchs_own_samples_are_right_or_refused(part):
    found = [
        (status, info.name, sample)
        for info in torch_samples.infos()[part::8]
        for status, sample in torch_samples.outcomes(info, 4)
    ]
    assert [each for each in found if each[0] == "wrong"] == []
    assert sum(each[0] == "right" for each in found) > len(found) / 2


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 4)), torch.randn(3, 32)


def test_diff_finds_the_first_layer_that_is_not_pytorchs():
    model, x = two_layers()
    graph = gg.from_torch(model, (x,))
    assert gg.diff(graph, {"input": x}, against="torch").ok
    graph.tensors["0.bias"].assign(np.zeros(256))
    found = gg.diff(graph, {"input": x}, against="torch")
    assert [each.node.name for each in found.nodes if each.is_fault] == ["0"] and found.nodes[
        -1
    ].accumulated > 1e-4


def test_diff_passes_a_model_in_bf16_and_draws_booleans():
    model, x = two_layers()
    assert gg.diff(gg.from_torch(model.bfloat16(), (x.bfloat16(),)), against="torch").ok
    masking = Of(lambda hidden: torch.arange(8.0).masked_fill(hidden, 9))
    assert gg.diff(gg.from_torch(masking, (torch.ones(8, dtype=torch.bool),)), against="torch").ok


def test_diff_takes_arrays_by_name(tmp_path):
    x = gg.new_tensor("f32", [3], "x")
    last = gg.set_name(gg.set_name(gg.set_name(x * 2, "a") + 1, "b") * 3, "c")
    np.savez(tmp_path / "theirs.npz", a=[2, 4, 6], b=[4, 6, 8], c=[12, 18, 24])
    found = gg.diff(last, {"x": [1, 2, 3]}, against=tmp_path / "theirs.npz")
    assert [each.status for each in found.nodes] == ["passed", "failed", "passed"]
    for against, words in (
        ({"d": [1]}, "unknown node 'd'"),
        ({"a": [1, 2]}, "has the shape"),
        ("torch", "from_torch"),
    ):
        with pytest.raises(gg.GraphError, match=words):
            gg.diff(last, against=against)


def test_convert_takes_a_saved_program_to_a_running_c_program(cli, libggml, tmp_path):
    model, x = two_layers()
    saved, file, source = (tmp_path / f"model.{suffix}" for suffix in ("pt2", "gguf", "c"))
    torch.export.save(torch.export.export(model, (x,)), saved)
    done = cli("convert --type q6_K --format json", saved, "-o", file, "--c", source)
    assert done.json["wider"] == [{"name": "0.weight", "ne": [32, 256, 1, 1], "type": "q8_0"}]
    assert gg.load_gguf(file).tensors["2.weight"].type == "q6_K"
    x.numpy().tofile(tmp_path / "x")
    program = torch_models.compiled(source, libggml)
    subprocess.run([program, file, tmp_path / "x", tmp_path / "y"], check=True)
    assert nmse(np.fromfile(tmp_path / "y", np.float32), model(x).detach().numpy()) < 1e-3
    short = subprocess.run([program, file, tmp_path / "y", tmp_path / "z"], capture_output=True, text=True)
    assert short.returncode == 1 and "size" in short.stderr


def test_pooled_tied_and_empty_outputs_in_real_ggml(libggml, tmp_path):
    module = Of(lambda x: (x.mean(1), x.sum(), x[:, ::2] + x[:, 1::2], x.argmax(-1), x.min(1)[1], x[:0]))
    inputs = {"x": torch.tensor([[[5.0, 9, 9], [5, 5, 5], [-1, 9, 0], [-1, -9, -1]]])}
    results = in_real_ggml(gg.from_torch(module, (), inputs), inputs, tmp_path, libggml)
    assert [x.tolist() for x in results] == [x.ravel().tolist() for x in module(**inputs)]


def test_names_stay_text_in_c(libggml, tmp_path):
    names = '"); abort(); //', "a\\", "*/ ??/\n#error", "é" * 80, "$graph %n"
    total = x = gg.new_tensor("f32", [2], names[0])
    for name in names:
        total = gg.set_name(total + gg.tensor([1.0, 2.0], name=name), name)
    assert in_real_ggml(gg.Graph(total), {x.name: [0, 1]}, tmp_path, libggml)[0].tolist() == [5, 11]


def test_forms_that_ggml_lacks_are_rewritten(libggml, tmp_path):
    images = iota(2, 3, 3, 2)
    graph = gg.Graph(
        [
            gg.win_part(images, 2),
            gg.pad_ext_circular(iota(2, 2), 3, 5),
            gg.get_rel_pos(iota(2, 5), 3, 3),
            gg.transpose(iota(3, 2)) + gg.transpose(iota(3, 2)),
            gg.cast(gg.pad(iota(3, type="f16"), 1), "f32"),
            gg.conv_transpose_1d(iota(3, 2, 2), iota(4, 2, 2), 2, 1),
            gg.conv_transpose_2d_p0(iota(2, 2, 2, 3), images, 2),
            gg.top_k(gg.sin(iota(9, 2)), 4),
            gg.roll(iota(3), 7),
            gg.xielu(iota(9) - 4, 0.5, 0.3, 0.2, -1e-6),
            gg.interpolate(images, 4, 5, 3, 2, "bilinear", align_corners=True),
        ]
    )
    assert worst(in_real_ggml(graph, {}, tmp_path, libggml), evaluate(graph.outputs)) < 1e-12


def test_a_node_that_ggml_cannot_run_is_named_and_nothing_is_written(cli, tmp_path):
    gg.save_graph(tmp_path / "in.gguf", gg.Graph(gg.set_name(gg.arange(5, 0, -1), "downward")))
    done = cli("convert", tmp_path / "in.gguf", "-o", tmp_path / "out.gguf", "--c", tmp_path / "out.c")
    assert (
        done.status == 2
        and "cannot run <ARANGE 'downward'" in done.err
        and len(list(tmp_path.iterdir())) == 1
    )


@pytest.mark.parametrize(
    "op", [name for name, op in gg.registry.items() if RELEASED.has(op) and not op.is_view]
)
def test_each_op_of_ggmls_has_a_builder_call(op):
    called = 0
    for node in gg.registry[op].samples():
        try:
            fitted = for_ggml(gg.Graph(node))
            called += len([builder_call(each) for each in fitted.nodes if each.parents or each.computes])
        except gg.GraphError:
            continue
        break
    assert called
