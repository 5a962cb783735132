"""Training and evaluation on a toy whose text has a known part to learn."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unspool
from tests.workspace.backbone import Backbone, half_predictable
from tests.workspace.support import NAMES
from unspool.workspace import Routing, attach, evaluate, run, storage, train
from unspool.workspace.backbone import linear_head
from unspool.workspace.config import WorkspaceConfig
from unspool.workspace.evaluation import bootstrap
from unspool.workspace.model import PlainAdapter, Workspace
from unspool.workspace.shortlist import ShortlistLoss, draw_shortlist

SIZES = {"slots": 2, "width": 16, "r_max": 2, "window": 64}
HELD_OUT = half_predictable(10 * 64 + 1, seed=2)
SHORT = half_predictable(300, seed=3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with unspool.load(Backbone()) as plain:
        text = half_predictable(4000, seed=1)
        folder = train(plain, text, tmp_path_factory.mktemp("trained"), epochs=4, learning_rate=0.02, **SIZES)
        report = evaluate(plain, HELD_OUT, folder, lambda_costs=[0.3, 1e6])
        yield SimpleNamespace(plain=plain, folder=folder, report=report)


@pytest.fixture
def plain():
    with unspool.load(Backbone()) as engine:
        yield engine


@pytest.mark.slow
def test_the_controller_spends_where_it_pays(trained):
    (base, _, full), (controller, frugal) = trained.report.of_kind("fixed"), trained.report.of_kind("controller")
    random = trained.report.of_kind("random")[0]
    assert base.loss - full.loss > 0.5
    assert base.loss - trained.report.of_kind("adapter")[0].loss > 0.5
    assert controller.cost == random.cost <= full.cost / 2
    assert base.loss - controller.loss > 0.8 * (base.loss - full.loss)
    assert 0 < controller.lead[0] < random.loss - controller.loss < controller.lead[1]
    assert (frugal.cost, frugal.loss) == (0, base.loss)


@pytest.mark.slow
def test_the_report_gives_what_decoding_gives(trained):
    pairs = [(HELD_OUT[at : at + 1], HELD_OUT[at + 1 : at + 65]) for at in range(0, 640, 64)]
    routes = [[], *storage.load(trained.folder).fixed_routes]
    routings = [Routing(budget=len(route), actions=[NAMES[code] for code in route]) for route in routes]
    points = trained.report.of_kind("fixed") + trained.report.of_kind("controller")[:1]
    with attach(trained.plain, trained.folder) as engine:
        for routing, point in zip([*routings, Routing(lambda_cost=0.3)], points, strict=True):
            results = engine.score_batch(pairs, routing=routing)
            assert -sum(result.score for result in results) / 640 == pytest.approx(point.loss, abs=1e-4)
            assert sum(entry.edits for result in results for entry in result.trace) / 640 == point.cost


def test_risk_and_cost_steer_the_controller(trained):
    def actions(**settings):
        with attach(trained.plain, trained.folder) as engine:
            trace = engine.score([0], [HELD_OUT[:200]], routing=Routing(**settings))[0].trace
        return [name for entry in trace for name in entry.actions if name != "stop"]

    assert 0 < len(actions(lambda_cost=0, kappa_risk=5)) < len(actions(lambda_cost=0))
    assert set(actions(cost={"mix": 1e3, "transform": 1e3})) == {"read"}


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["states", "workspace", "trials", "controller", "adapter"])
def test_an_interrupted_run_resumes_to_the_same_weights(plain, tmp_path, monkeypatch, stage):
    def interrupt(name, done, total):
        monkeypatch.setattr(run, "_SAVE_SECONDS", 0 if name == stage else 1e9)
        if (name, done) == (stage, 1):
            raise KeyboardInterrupt

    whole = train(plain, SHORT, tmp_path / "whole", **SIZES)
    with pytest.raises(KeyboardInterrupt):
        train(plain, SHORT, tmp_path / "cut", progress=interrupt, **SIZES)
    with pytest.raises(unspool.InputError, match="finish it"):
        attach(plain, tmp_path / "cut")
    monkeypatch.undo()
    firsts, plain.backend.hidden_tokens = {}, 0
    train(plain, SHORT, tmp_path / "cut", progress=lambda name, done, _: firsts.setdefault(name, done), **SIZES)
    assert (tmp_path / "cut" / storage.FILE).read_bytes() == (whole / storage.FILE).read_bytes()
    assert [path.name for path in (tmp_path / "cut").iterdir()] == [storage.FILE]
    probes = 3 * 32
    assert plain.backend.hidden_tokens == probes + (299 - 64 if stage == "states" else 0)
    assert firsts[stage] == (0 if stage in ("states", "trials") else 1)


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True])
def test_another_run_in_the_folder_is_kept_unless_overwritten(plain, tmp_path, finished):
    if finished:
        train(plain, SHORT, tmp_path, **SIZES)
        train(plain, SHORT, tmp_path, progress=lambda *_: pytest.fail("it trained again"), **SIZES)
    else:
        with pytest.raises(ZeroDivisionError):
            train(plain, SHORT, tmp_path, progress=lambda _, done, total: 1 / (2 - done), **SIZES)
    with pytest.raises(unspool.InputError, match="differs in seed, text"):
        train(plain, SHORT[1:], tmp_path, seed=1, **SIZES)
    with unspool.load(Backbone(salt=2)) as other, pytest.raises(unspool.InputError, match="another model"):
        train(other, SHORT, tmp_path, **SIZES)
    train(plain, SHORT, tmp_path, seed=1, overwrite=True, adapter=False, **SIZES)
    assert storage.load(tmp_path).training["seed"] == 1
    assert not evaluate(plain, HELD_OUT[:200], tmp_path).of_kind("adapter")


@pytest.mark.slow
def test_what_an_interrupted_removal_leaves_is_not_taken_for_this_texts_states(plain, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(plain, HELD_OUT, tmp_path / "used", progress=lambda _, done, total: 1 / (2 - done), **SIZES)
    (tmp_path / "used" / run.SCRATCH / "settings.json").unlink()
    used, new = (train(plain, SHORT, tmp_path / name, **SIZES) / storage.FILE for name in ("used", "new"))
    assert used.read_bytes() == new.read_bytes()


def test_a_second_run_cannot_enter_a_folder_in_use(plain, tmp_path):
    def intrude(stage, done, total):
        if (stage, done) == ("states", 1):
            with pytest.raises(unspool.InputError, match="another training run"):
                train(plain, HELD_OUT, tmp_path, overwrite=True, **SIZES)

    train(plain, SHORT, tmp_path, progress=intrude, **SIZES)


@pytest.mark.parametrize("window", [None, 10, 90])
def test_the_training_text_does_not_pass_for_held_out(trained, window):
    with pytest.raises(unspool.InputError, match="text that training did not see"):
        evaluate(trained.plain, half_predictable(200, seed=1), trained.folder, lambda_costs=0.1, window=window)


def test_training_leaves_the_callers_random_numbers_alone(plain, tmp_path):
    before = torch.get_rng_state()
    with torch.no_grad():
        evaluate(plain, HELD_OUT[:200], train(plain, SHORT, tmp_path, **SIZES))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (SHORT[:100], {}, "99 tokens.*two windows of 64"),
        ([], {}, "0 tokens"),
        ([*SHORT, 24], {}, "outside the model's 24"),
        ([0.5] * 200, {}, "token ids"),
        ("notes.txt", {}, "no tokenizer"),
        (SHORT, {"slots": 0}, "slots"),
        (SHORT, {"window": 1}, "window"),
        (SHORT, {"learning_rate": 0}, "learning_rate"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(plain, tmp_path, text, settings, cause):
    with pytest.raises(unspool.InputError, match=cause):
        train(plain, text, tmp_path / "new", **SIZES | settings)
    assert not (tmp_path / "new").exists()


def test_the_readout_starts_at_zero_and_the_adapter_is_the_same_size():
    workspace, adapter = Workspace(WorkspaceConfig(576)), PlainAdapter(WorkspaceConfig(576))
    assert not workspace.training_shift(torch.randn(8, 576)).any()
    size = sum(value.numel() for name, value in workspace.named_parameters() if "controller" not in name)
    assert sum(value.numel() for value in adapter.parameters()) == pytest.approx(size, rel=0.002)


def test_the_shortlist_loss_and_its_gradient_are_close_to_the_true_ones():
    torch.manual_seed(0)
    head, hidden = torch.randn(2000, 16), torch.randn(400, 16) * 0.7
    # The Gumbel trick, since what torch.multinomial draws for a seed differs between versions.
    targets = (hidden @ head.T - torch.rand(400, 2000).log().neg().log()).argmax(1)
    common = torch.cat([targets[:1], torch.arange(50)]).unique()
    shortlist, loss = draw_shortlist(hidden @ head.T, targets, common), ShortlistLoss(head, common)
    for size, tolerance in ((0.0, 0.01), (0.1, 0.2)):
        shift = (size * torch.randn(400, 16)).requires_grad_()
        true = torch.nn.functional.cross_entropy((hidden + shift) @ head.T, targets, reduction="none")
        estimate = loss(shift, shortlist)
        torch.testing.assert_close(estimate, true, atol=tolerance, rtol=0)
        assert estimate.mean().item() == pytest.approx(true.mean().item(), abs=0.01)
        slopes = [torch.autograd.grad(values.sum(), shift)[0].flatten() for values in (estimate, true)]
        assert torch.cosine_similarity(*slopes, 0) > 0.98


@pytest.mark.parametrize("scale", [1, 1 / 16])
def test_training_sees_a_scale_that_follows_the_head(scale):
    backbone = Backbone()
    backbone.head_weights = lambda: backbone.weights / scale
    np.testing.assert_allclose(linear_head(backbone, SHORT[:8]), backbone.weights, rtol=1e-3)


def test_the_bootstrap_agrees_with_the_normal_interval():
    means = np.random.default_rng(0).normal(1, 2, 400)
    margin = 1.96 * means.std() / 20
    interval = bootstrap(means * 50, np.full(400, 50), seed=0)
    assert interval == pytest.approx((means.mean() - margin, means.mean() + margin), abs=0.1 * margin)
