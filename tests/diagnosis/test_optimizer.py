"""The findings about what an optimizer does to the norms."""

import copy

import pytest
import torch
from torch import nn

import normkit
from tests.diagnosis.support import batch, codes, found, found_and_fixed, healthy, llama, tokens


@pytest.mark.parametrize("build, make", [(healthy, batch), (llama, tokens)])
def test_weight_decay_and_a_fix_that_keeps_all_else(build, make):
    model = build()
    assert codes(model, make(), optimizer=torch.optim.Adam(model.parameters())) == []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0.2)
    found_and_fixed("weight-decay-on-norms", model, make(), optimizer=optimizer)
    before = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for (name, new), old in zip(model.named_parameters(), before.parameters(), strict=True):
        is_norm = "Norm" in type(model.get_submodule(name.rpartition(".")[0])).__name__
        torch.testing.assert_close(new, old * (1 if is_norm else 0.9))


def test_parameters_that_the_optimizer_lacks():
    model = healthy()
    optimizer = torch.optim.SGD(model.parameters())
    model[1] = nn.GroupNorm(2, 8)
    assert found_and_fixed("missing-from-optimizer", model, batch(), optimizer=optimizer).layer == "1"
    model[1] = nn.GroupNorm(2, 8).requires_grad_(False)
    assert "missing-from-optimizer" not in codes(model, batch(), optimizer=optimizer)


def test_fixes_keep_the_names_of_an_optimizers_parameters():
    model = healthy()
    optimizer = torch.optim.AdamW(model[:4].named_parameters())
    for code in ("missing-from-optimizer", "weight-decay-on-norms"):
        found_and_fixed(code, model, batch(), optimizer=optimizer)
    for group in optimizer.param_groups:
        assert [id(model.get_parameter(name)) for name in group["param_names"]] == list(map(id, group["params"]))


def test_gains_are_not_given_to_muon():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)), batch()
    optimizers = [torch.optim.Adam([model[0].bias]), torch.optim.Muon([model[0].weight])]
    assert "second optimizer" in found("missing-from-optimizer", model, x, optimizer=optimizers[1])[0].fix
    found_and_fixed("missing-from-optimizer", model, x, optimizer=optimizers)
    assert [len(each.param_groups) for each in optimizers] == [2, 1]


def test_several_optimizers():
    model = healthy()
    optimizers = [torch.optim.SGD(model[:4].parameters()), torch.optim.AdamW(model[4:].parameters())]
    assert codes(model, batch(), optimizer=optimizers) == ["weight-decay-on-norms"]
    assert found_and_fixed("weight-decay-on-norms", model, batch(), optimizer=optimizers).layer == "5"


def test_what_is_not_this_models_optimizer_is_refused():
    with pytest.raises(normkit.ArgumentError, match="none of this model's parameters"):
        normkit.doctor(healthy(), (batch(),), optimizer=torch.optim.SGD(healthy().parameters()))
    with pytest.raises(TypeError, match="optimizer must be"):
        normkit.doctor(healthy(), (batch(),), optimizer=torch.optim.SGD)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind, rate", [(torch.optim.Adam, 1e-5), (torch.optim.Adam, 1e-2), (torch.optim.SGD, 1e-2)])
@pytest.mark.parametrize("unit_offset", [False, True])
def test_gains_are_stuck_exactly_if_a_real_step_leaves_them(dtype, kind, rate, unit_offset):
    model, x = normkit.RMSNorm(32, unit_offset=unit_offset).to(dtype), torch.randn(4, 32, dtype=dtype)
    optimizer, before = (
        kind(model.parameters(), rate, **{"eps": 1e-4} if kind is torch.optim.Adam else {}),
        model.weight.clone(),
    )

    def loss(y):
        return y.float().square().mean() * (10 if kind is torch.optim.Adam else 0.1) + y.float().mean() * 0.1

    is_found = "stuck-gains" in codes(model, x, optimizer=optimizer, loss=loss)
    loss(model(x)).backward()
    optimizer.step()
    assert is_found == ((model.weight == before).float().mean() > 0.5)


def test_stuck_gains_without_an_optimizer():
    model = llama().bfloat16()
    assert {finding.severity for finding in found("stuck-gains", model.eval(), tokens())} == {"note"}
    assert found_and_fixed("stuck-gains", model.train(), tokens()).severity == "warning"
    assert codes(model.bfloat16().requires_grad_(False), tokens()) == []


def test_warm_up_and_compensated_sums_leave_no_gain_stuck():
    model, x = nn.LayerNorm(6).bfloat16(), batch().bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3)
    assert codes(model, x, optimizer=optimizer) == []
    compensated = torch.optim.Optimizer(model.parameters(), {"lr": 1e-5, "kahan_sum": True})
    assert codes(model, x, optimizer=compensated) == []
