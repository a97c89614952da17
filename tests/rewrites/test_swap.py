import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import normkit
from normkit.rewrites import swap as swapping
from tests.hand_written import NORMS, hand_written, module_with
from tests.models import (
    Forces,
    Transposing,
    network,
    offloaded,
    with_random_statistics,
)

METHODS = ["batch", "instance", "group", "layer", "channel", "switchable", "batch-instance"]


@pytest.mark.parametrize("source, target", list(itertools.permutations(METHODS, 2)))
def test_swap_between_any_two(source, target):
    model = network()
    weight = model[1].weight
    if source != "batch":
        normkit.swap(model, "batch", source)
    report = normkit.swap(model, source, target)
    assert report.changed == ["1", "5"] and "fine-tuning" in str(report) and model[1].weight is weight
    assert type(model[1]).__name__.lower().startswith({"layer": "group"}.get(target, target.replace("-", "")))
    assert ("1.running_mean" in model.state_dict()) == (target in ("batch", "switchable", "batch-instance"))
    pickle.loads(pickle.dumps(model))(torch.randn(2, 3, 4, 5)).sum().backward()


def test_swap_picks_group_counts_and_filters_by_name():
    model = nn.ModuleDict({"a": network(), "b": network()})
    assert normkit.swap(model, "batch", "group", "b").changed == ["b.1", "b.5"]
    assert [model.b[1].num_groups, model.b[5].num_groups] == [6, 25] and type(model.a[1]) is nn.BatchNorm2d
    assert normkit.swap(model, "batch", "layer", lambda name: name.endswith("5")).changed == ["a.5"]


@pytest.mark.parametrize("name, offset", [("llama", 0), ("gemma", 1)])
def test_swap_between_layer_and_rms(name, offset):
    model, x = nn.Sequential(hand_written(NORMS[name])), torch.randn(3, 16)
    del model[0].b
    parameter, weight = model[0].w, model[0].w.detach() + offset
    assert normkit.swap(model, "rms", "layer").changed == ["0"] and model[0].weight is parameter
    torch.testing.assert_close(model(x), nn.functional.layer_norm(x, (16,), weight, eps=1e-3))
    normkit.swap(model, "layer", "rms")
    torch.testing.assert_close(model(x), nn.functional.rms_norm(x, (16,), weight, eps=1e-3))


def library_norm(path, *args, **kwargs):
    package, name = path.rsplit(".", 1)
    return getattr(pytest.importorskip(package), name)(*args, **kwargs)


DIFFUSERS, WAN = "diffusers.models.normalization", "diffusers.models.autoencoders.autoencoder_kl_wan.WanRMS_norm"
ON_CENTRED_INPUT = {
    "LayerNorm": (lambda: nn.LayerNorm(8), "layer", "rms", -1),
    "RMSNorm": (lambda: normkit.RMSNorm(8, 1e-5, bias=True, unit_offset=True), "rms", "layer", -1),
    "Gemma": (lambda: library_norm("transformers.models.gemma.modeling_gemma.GemmaRMSNorm", 8), "rms", "layer", -1),
    "FP32LayerNorm": (lambda: library_norm(f"{DIFFUSERS}.FP32LayerNorm", 8), "layer", "rms", -1),
    "diffusers": (lambda: library_norm(f"{DIFFUSERS}.RMSNorm", 8, 1e-6, bias=True), "rms", "layer", -1),
    "no weight": (lambda: library_norm(f"{DIFFUSERS}.RMSNorm", 8, 1e-6, False), "rms", "layer", -1),
    "Wan": (lambda: library_norm(WAN, 8, bias=True), "rms", "layer", 1),
    "Wan, last axis": (lambda: library_norm(WAN, 8, channel_first=False), "rms", "layer", -1),
}


@pytest.mark.parametrize("build, source, target, axis", ON_CENTRED_INPUT.values(), ids=ON_CENTRED_INPUT)
def test_on_centred_input_layer_and_rms_norm_agree(build, source, target, axis):
    norm, x = build(), torch.randn(2, 8, 3, 8)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    expected = norm(x := x - x.mean(axis, keepdim=True))
    with normkit.backend("reference"):
        assert normkit.swap(norm, source, target).changed == [""]
        torch.testing.assert_close(pickle.loads(pickle.dumps(norm))(x), expected)
        assert torch.allclose(norm(x + 1), expected, atol=1e-4) == (target == "layer")


def test_the_dtype_of_the_output_stays():
    t5 = library_norm("transformers.models.t5.modeling_t5.T5LayerNorm", 8)
    upcasting = hand_written(lambda m, x: nn.functional.layer_norm(x.float(), (16,)))
    assert normkit.swap(t5, "rms", "layer").changed and "returns float32" in str(
        normkit.swap(upcasting, "layer", "rms")
    )
    with normkit.backend("reference"):
        assert t5.half()(torch.ones(8)).dtype is torch.float16


@pytest.mark.parametrize("target", ["group", "batch"])
@pytest.mark.parametrize("path", ["torchvision.ops.FrozenBatchNorm2d", "timm.layers.FrozenBatchNormAct2d"])
def test_swap_takes_frozen_batch_norm(path, target):
    norm, x = with_random_statistics(library_norm(path, 4)).eval(), torch.randn(2, 4, 3, 3)
    expected = norm(x) if target == "batch" else nn.functional.group_norm(x, 2, norm.weight, norm.bias)
    assert "new parameters" in str(normkit.swap(norm, "batch", target)) and norm.weight.requires_grad
    torch.testing.assert_close(norm(x), expected.relu() if "Act" in path else expected)


def sequence_and_head(m, x):
    return m.last(m.first(m.conv(x).relu() + 1).mean(-1))


@pytest.mark.parametrize("target", ["instance", "batch-instance"])
@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_instance_norm_needs_positions(kind, has_example, target):
    model, x = (
        module_with(sequence_and_head, conv=nn.Conv1d(4, 4, 1), first=kind(4), last=kind(4)),
        torch.randn(3, 4, 5),
    )
    with normkit.backend("reference"):
        report = normkit.swap(model, "batch", target, example_inputs=(x,) if has_example else None)
        assert report.changed == ["first"] and "one position" in report.entries[1].detail and model(x).shape == (3, 4)


def test_instance_norm_after_global_pooling_or_of_an_unknown_rank():
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    assert "pooled" in str(normkit.swap(pooled, "batch", "instance"))
    norm, x = nn.GroupNorm(2, 4), torch.randn(4, 4, 5)
    normkit.swap(norm, "group", "instance")
    torch.testing.assert_close(norm(x), nn.functional.instance_norm(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.norm(nn.functional.avg_pool2d(x, x.shape[2:])),
        lambda m, x: m.norm(x.mean((2, 3)).view(-1, 4, 1, 1)),
    ],
)
def test_instance_norm_after_pooling_by_hand(forward):
    assert "pooled" in str(normkit.swap(module_with(forward, norm=nn.BatchNorm2d(4)), "batch", "instance"))


def test_filter_response_norm_gets_the_bias_that_it_needs():
    norm, x = nn.BatchNorm1d(4), torch.randn(2, 4, 3)
    norm.bias = None
    normkit.swap(norm, "batch", "filter-response")
    with normkit.backend("reference"):
        torch.testing.assert_close(norm(x), (x / (x.square().mean(2, keepdim=True) + 1e-5).sqrt()).relu())


WITHOUT_INPUT = {
    "a property": (property(lambda m: m[0].running_mean), False),
    "a penalty": (lambda m: m[0].running_var.log().sum(), False),
    "fusing": (lambda m: m[0].bias - m[0].running_mean * m[0].running_var.rsqrt(), True),
}


@pytest.mark.parametrize("member, swaps", WITHOUT_INPUT.values(), ids=WITHOUT_INPUT)
def test_a_parent_that_reads_the_statistics_without_input(member, swaps):
    model = type("Parent", (nn.Sequential,), {"member": member})(nn.BatchNorm1d(4))
    assert bool(normkit.swap(model, "batch", "group").changed) == swaps


def one_sample_uses_the_statistics(m, x):
    return m.norm(x) if len(x) > 1 else nn.functional.batch_norm(x, m.norm.running_mean, m.norm.running_var)


def test_a_norm_whose_statistics_are_read_keeps_them():
    model, hooked = module_with(one_sample_uses_the_statistics, norm=nn.BatchNorm1d(16)), nn.BatchNorm1d(16)
    hooked.register_forward_hook(lambda norm, args, y: y * norm.running_var)
    for each in (model, hooked):
        assert "which GroupNorm lacks" in str(normkit.swap(each, "batch", "group"))
        assert normkit.sync(each).changed and normkit.swap(each, "batch", "ghost-batch").changed


def test_a_norm_keeps_the_methods_and_keywords_that_are_used():
    resetting = type("Resetting", (nn.BatchNorm1d,), {"forget": lambda self: None})(4)
    model = module_with(lambda m, x: m.norm.forget() or m.norm(x), norm=resetting)
    assert "uses its forget" in str(normkit.sync(model))
    model = module_with(lambda m, x, mask: m.norm(x, mask=mask), norm=normkit.BatchNorm1d(4))
    assert "called with mask=" in str(normkit.swap(model, "batch", "channel"))
    assert normkit.swap(model, "batch", "group").changed


@pytest.mark.parametrize("rewrite", [normkit.sync, lambda model: normkit.swap(model, "batch", "group")])
def test_offloaded_and_differentiating_models(rewrite):
    assert all("offloaded" in entry.detail for entry in rewrite(offloaded(network())))
    assert rewrite(network().to("meta")).changed == ["1", "5"]
    released = offloaded(network())
    pytest.importorskip("accelerate.hooks").remove_hook_from_module(released, recurse=True)
    assert rewrite(released).changed == ["1", "5"] and "forward" not in vars(released[1])
    model = Forces()
    assert rewrite(model).changed == ["bn"] and model(torch.randn(3, 4)).isfinite().all()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("batch", "rms"), "cannot swap"),
        (("bn", "group"), "unknown method"),
        (("batch", "group", "nope"), "no norm's name"),
        (("batch", "group", nn.BatchNorm2d(3)), "names, not modules"),
    ],
)
def test_swap_mistakes(arguments, message):
    with pytest.raises(normkit.ArgumentError, match=message):
        normkit.swap(network(), *arguments)


def test_an_error_half_way_leaves_the_model_as_it_was(monkeypatch):
    model, counts = network(), iter([3])
    before = copy.deepcopy(model)
    monkeypatch.setattr(swapping, "_group_count", lambda *_: next(counts))
    with pytest.raises(StopIteration):
        normkit.swap(model, "batch", "group")
    assert repr(model) == repr(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict())


class ByRank(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT if x.dim() == 3 else super().forward(x)


class Conditional(nn.BatchNorm1d):
    def forward(self, x, shift=None):
        return super().forward(x) if shift is None else super().forward(x) + shift


class AlwaysEval(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class Doubling(normkit.BatchNorm1d):
    def normalize(self, *args):
        return 2 * super().normalize(*args)


PRUNED = [prune.identity(kind(3), "weight") for kind in (nn.BatchNorm1d, normkit.BatchNorm1d)]


@pytest.mark.parametrize("norm", [ByRank(3), Conditional(3), AlwaysEval(3), Doubling(3), *PRUNED])
def test_nothing_that_a_subclass_adds_is_lost(norm):
    assert normkit.sync(norm).changed == normkit.swap(norm, "batch", "group").changed == []


CLASS_TESTS = {
    "isinstance": (lambda m, x: m.norm(x.mT).mT if isinstance(m.norm, (nn.BatchNorm1d, nn.Conv1d)) else x, False),
    "type": (lambda m, x: m.norm(x.mT).mT if type(m.norm) is nn.BatchNorm1d else x, False),
    "another class": (lambda m, x: x if isinstance(m.norm, nn.LSTM) or type(m.norm) is nn.GRU else m.norm(x), True),
}


@pytest.mark.parametrize("rewrite", [normkit.sync, lambda model: normkit.swap(model, "batch", "group")])
@pytest.mark.parametrize("forward, is_converted", CLASS_TESTS.values(), ids=CLASS_TESTS)
def test_a_parent_that_asks_for_the_norms_class(rewrite, forward, is_converted):
    model = type("Parent", (nn.Module,), {"forward": forward})()
    model.norm = nn.BatchNorm1d(16)
    (entry,) = rewrite(model)
    assert entry.changed == is_converted and (is_converted or "asks for its class" in entry.detail)


def test_a_batch_norm_keeps_its_switch():
    class Adapting(nn.BatchNorm1d):
        def forward(self, x):
            return nn.functional.batch_norm(x, None, None, training=True) if self.adapts else super().forward(x)

    norm = Adapting(4)
    norm.adapts = False
    assert all("its adapts" in str(report) for report in (normkit.sync(norm), normkit.swap(norm, "batch", "group")))
    assert type(norm) is Adapting


def test_swap_inside_torchs_encoder():
    model, x = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2),
        torch.randn(2, 3, 8),
    )
    normkit.swap(model, "layer", "rms")
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), model.train()(x))


def test_swap_from_a_norm_without_a_rank():
    model = nn.Sequential(nn.Linear(4, 16), nn.GroupNorm(2, 16))
    normkit.swap(model, "group", "batch")
    assert model(torch.randn(9, 4)).mean(0).abs().max() < 1e-5


def test_sync_reports_what_it_cannot_convert():
    model = nn.ModuleList([nn.BatchNorm2d(3, momentum=None), nn.SyncBatchNorm(3), Transposing(3), nn.GroupNorm(1, 3)])
    assert normkit.sync(model).changed == ["0", "1"]
    assert type(model[0]) is normkit.SyncBatchNorm and model[0].momentum is None


def test_a_state_dict_from_a_swap_that_dropped_the_bias():
    norm = nn.LayerNorm(8)
    nn.init.ones_(norm.bias)
    normkit.swap(norm, "layer", "rms")
    incomplete = norm.state_dict()
    del incomplete["bias"]
    with pytest.raises(RuntimeError, match="Missing key"):
        norm.load_state_dict(incomplete)
    norm.load_state_dict(nn.RMSNorm(8).state_dict())  # which has the keys and the version of release 0.1.0's
    assert not norm.bias.any()


def test_a_norm_that_its_parent_runs_or_fills_by_hand():
    model = module_with(lambda m, x: nn.functional.layer_norm(x, (4,), m.norm.weight), norm=nn.LayerNorm(4))
    assert "never calls it" in str(normkit.swap(model, "layer", "rms"))
    adaptive = nn.BatchNorm1d(4)
    del adaptive.weight
    adaptive.weight = torch.ones(4)
    assert "no parameter" in str(normkit.sync(adaptive))


def test_a_model_that_diffusers_offloads_in_groups(tmp_path):
    model = nn.Sequential(network()).eval()
    offload = pytest.importorskip("diffusers.hooks").apply_group_offloading
    offload(model, torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    x = torch.randn(2, 3, 2, 2)
    for report in (normkit.swap(model, "batch", "group"), normkit.fold(model, (x,)), normkit.recalibrate(model, [x])):
        assert len(report) == 2 and all("offloaded" in entry.detail for entry in report)


@pytest.mark.parametrize("converter", ["timm.layers.convert_sync_batchnorm", None])
def test_a_sync_converter_keeps_the_activation(converter):
    norm, x = library_norm("timm.layers.GroupNormAct", 8, 2).eval(), torch.randn(4, 8, 3, 3)
    normkit.swap(norm, "group", "batch")
    norm = pickle.loads(pickle.dumps(norm))
    converted = library_norm(converter, norm) if converter else nn.SyncBatchNorm.convert_sync_batchnorm(norm)
    assert isinstance(converted, nn.SyncBatchNorm)
    torch.testing.assert_close(converted.eval()(x), (x / (1 + 1e-5) ** 0.5).relu())
